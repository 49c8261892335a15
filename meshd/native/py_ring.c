#include "binding.h"
#include "ring.h"

typedef struct {
    PyObject_HEAD
    Py_buffer region, doors;
    struct ring *ring;
    struct door *door; /* where the node of a step program sleeps */
    uint64_t next_ticket; /* the ring knows only its low half */
    struct patience patience;
} Publisher;

static PyObject *publisher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *region, *doors;
    uint32_t rank;
    unsigned long long first_ticket;
    int spin;
    if (!PyArg_ParseTuple(args, "OOIKp", &region, &doors, &rank, &first_ticket, &spin)) return NULL;
    Publisher *self = (Publisher *)PyType_GenericAlloc(type, 0);
    if (!self || !hold_region(region, &self->region, sizeof(struct ring), true) ||
        !hold_region(doors, &self->doors, (rank + 1) * sizeof(struct door), true)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    self->ring = self->region.buf;
    self->door = (struct door *)self->doors.buf + rank;
    self->patience.spin = spin;
    self->next_ticket = first_ticket;
    ring_format(self->ring, (uint32_t)first_ticket);
    return (PyObject *)self;
}

static void publisher_dealloc(Publisher *self) {
    PyBuffer_Release(&self->region);
    PyBuffer_Release(&self->doors);
    free_object(self);
}

static void publish(Publisher *self, struct ticket *ticket) {
    ticket->number = (uint32_t)self->next_ticket++;
    ring_publish(self->ring, *ticket);
    door_knock(self->door, AWAITS_OWNER);
}

static PyObject *publisher_publish(Publisher *self, PyObject *const *args, Py_ssize_t count) {
    struct ticket ticket;
    if (!check_arity(count, 3) || !as_u32(args[0], &ticket.op) || !as_u32(args[1], &ticket.arg))
        return NULL;
    ticket.limit = PyLong_AsUnsignedLongLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    publish(self, &ticket);
    Py_RETURN_NONE;
}

static PyObject *publisher_next_ticket(Publisher *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(self->next_ticket);
}

static PyObject *publisher_collect(Publisher *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t ticket;
    if (!check_arity(count, 2) || !as_u32(args[0], &ticket)) return NULL;
    double timeout_s = PyFloat_AsDouble(args[1]);
    if (PyErr_Occurred()) return NULL;

    if (timeout_s > 0) {
        enum outcome outcome;
        int64_t deadline_ns = timeout_s < 1e9 ? now_ns() + (int64_t)(timeout_s * 1e9) : FOREVER;
        struct patience patience = self->patience; /* another thread may wait meanwhile */
        WAIT(outcome, &patience, ring_await(self->ring, ticket, &patience, deadline_ns));
        self->patience = patience;
        if (outcome == INTERRUPTED) return NULL;
    }
    struct completion completion;
    if (!ring_collect(self->ring, ticket, &completion)) Py_RETURN_NONE;
    return Py_BuildValue("II", completion.result, completion.status);
}

static PyObject *publisher_call(Publisher *self, PyObject *const *args, Py_ssize_t count) {
    struct ticket ticket = {.limit = NO_LIMIT};
    if (!check_arity(count, 2) || !as_u32(args[0], &ticket.op) || !as_u32(args[1], &ticket.arg))
        return NULL;
    publish(self, &ticket);

    struct patience patience = self->patience;
    PyThreadState *thread = NULL;
    lend_gil(&patience, &thread);
    ring_linger(self->ring, ticket.number, &patience);
    regain_gil(&patience, thread);
    self->patience = patience;

    struct completion completion;
    if (!ring_collect(self->ring, ticket.number, &completion) || completion.status) Py_RETURN_NONE;
    return PyLong_FromUnsignedLong(completion.result);
}

static PyObject *publisher_claimant(Publisher *self, PyObject *number) {
    uint32_t ticket;
    if (!as_u32(number, &ticket)) return NULL;
    int node = ring_claimant(self->ring, ticket);
    return node < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(node);
}

static PyObject *publisher_edges(Publisher *self, PyObject *number) {
    uint32_t index;
    if (!as_u32(number, &index)) return NULL;
    return PyLong_FromUnsignedLongLong(ring_edges(self->ring, index % MAX_NODES));
}

static PyObject *publisher_forget_node(Publisher *self, PyObject *number) {
    uint32_t index;
    if (!as_u32(number, &index)) return NULL;
    ring_forget_node(self->ring, index % MAX_NODES);
    Py_RETURN_NONE;
}

static PyObject *publisher_close(Publisher *self, PyObject *unused) {
    ring_close(self->ring);
    bell_ring(&self->door->bell, 1);
    Py_RETURN_NONE;
}

static PyObject *publisher_hold(Publisher *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(ring_hold(self->ring));
}

static PyObject *publisher_lower_limit(Publisher *self, PyObject *args) {
    uint32_t ticket;
    unsigned long long limit;
    if (!PyArg_ParseTuple(args, "IK", &ticket, &limit)) return NULL;
    ring_lower_limit(self->ring, ticket, limit);
    Py_RETURN_NONE;
}

static PyObject *publisher_end_hold(Publisher *self, PyObject *unused) {
    ring_end_hold(self->ring);
    door_knock(self->door, AWAITS_OWNER);
    Py_RETURN_NONE;
}

static PyMethodDef publisher_methods[] = {
    METHOD("publish", publisher_publish, METH_FASTCALL),
    METHOD("next_ticket", publisher_next_ticket, METH_NOARGS),
    METHOD("collect", publisher_collect, METH_FASTCALL),
    METHOD("call", publisher_call, METH_FASTCALL),
    METHOD("claimant", publisher_claimant, METH_O),
    METHOD("edges", publisher_edges, METH_O),
    METHOD("forget_node", publisher_forget_node, METH_O),
    METHOD("hold", publisher_hold, METH_NOARGS),
    METHOD("lower_limit", publisher_lower_limit, METH_VARARGS),
    METHOD("end_hold", publisher_end_hold, METH_NOARGS),
    METHOD("close", publisher_close, METH_NOARGS),
    {0},
};

static PyType_Slot publisher_slots[] = {{Py_tp_new, publisher_new},
                                        {Py_tp_dealloc, publisher_dealloc},
                                        {Py_tp_methods, publisher_methods},
                                        {0}};

PyType_Spec publisher_spec = {"meshd.native.Publisher", sizeof(Publisher), 0, Py_TPFLAGS_DEFAULT,
                              publisher_slots};

typedef struct {
    PyObject_HEAD
    Py_buffer region;
    struct node node;
} Node;

static PyObject *node_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *region;
    uint32_t index, next_ticket;
    int completion_fd, spin;
    if (!PyArg_ParseTuple(args, "OIIip", &region, &index, &next_ticket, &completion_fd, &spin))
        return NULL;
    Node *self = (Node *)PyType_GenericAlloc(type, 0);
    if (!self || !hold_region(region, &self->region, sizeof(struct ring), true) ||
        !check_header(&self->region, RING_MAGIC)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    self->node = (struct node){self->region.buf, index % MAX_NODES, next_ticket, completion_fd,
                               {.spin = spin}, 0, NULL};
    ring_enter(&self->node);
    return (PyObject *)self;
}

static void node_dealloc(Node *self) {
    PyBuffer_Release(&self->region);
    free_object(self);
}

struct node *node_of(PyObject *object) {
    if (PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)node_dealloc)
        return &((Node *)object)->node;
    PyErr_SetString(PyExc_TypeError, "need a Node");
    return NULL;
}

static PyObject *ticket_tuple(struct ticket ticket) {
    return tuple_of((uint64_t[]){ticket.number, ticket.op, ticket.arg, ticket.limit}, 4);
}

static PyObject *node_claim(Node *self, PyObject *unused) {
    struct ticket ticket;
    return ring_claim(&self->node, &ticket) ? ticket_tuple(ticket) : Py_NewRef(Py_None);
}

static PyObject *node_take(Node *self, PyObject *unused) {
    struct ticket ticket;
    enum outcome outcome;
    WAIT(outcome, &self->node.patience, ring_take(&self->node, &ticket, FOREVER));
    if (outcome == INTERRUPTED) return NULL;
    return outcome == DONE ? ticket_tuple(ticket) : Py_NewRef(Py_None);
}

static PyObject *node_complete(Node *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t ticket;
    struct completion completion;
    if (!check_arity(count, 3) || !as_u32(args[0], &ticket) ||
        !as_u32(args[1], &completion.result) || !as_u32(args[2], &completion.status))
        return NULL;
    ring_complete(&self->node, ticket, completion);
    Py_RETURN_NONE;
}

static PyObject *node_begin_step(Node *self, PyObject *step) {
    if (!self->node.entry) return PyErr_Format(PyExc_RuntimeError, "no ticket has been taken");
    return PyLong_FromLong(ring_begin_step(&self->node, PyLong_AsUnsignedLongLongMask(step)));
}

static PyObject *node_has_news(Node *self, PyObject *unused) {
    return PyBool_FromLong(ring_has_news(&self->node));
}

static PyObject *node_is_holding(Node *self, PyObject *unused) {
    return PyBool_FromLong(ring_is_holding(self->node.ring));
}

static PyObject *node_closed(Node *self, PyObject *unused) {
    return PyBool_FromLong(ring_closed(self->node.ring));
}

static PyMethodDef node_methods[] = {
    METHOD("claim", node_claim, METH_NOARGS),
    METHOD("take", node_take, METH_NOARGS),
    METHOD("complete", node_complete, METH_FASTCALL),
    METHOD("begin_step", node_begin_step, METH_O),
    METHOD("has_news", node_has_news, METH_NOARGS),
    METHOD("is_holding", node_is_holding, METH_NOARGS),
    METHOD("closed", node_closed, METH_NOARGS),
    {0},
};

static PyType_Slot node_slots[] = {
    {Py_tp_new, node_new}, {Py_tp_dealloc, node_dealloc}, {Py_tp_methods, node_methods}, {0}};

PyType_Spec node_spec = {"meshd.native.Node", sizeof(Node), 0, Py_TPFLAGS_DEFAULT, node_slots};
