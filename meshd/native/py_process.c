/* What a script's snapshots need to do to their process, and to know of it. */
#include "binding.h"

#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

/* The fork is made by a go-between that shares our memory and ends at once. So there is one copy of
 * the page tables and not two, the C libraries' fork handlers run, and the copy's parent is the
 * nearest subreaper. The caller has blocked every signal. */
static PyObject *fork_orphan(PyObject *module, PyObject *unused) {
    static volatile pid_t copy;
    static volatile int error;
    sigset_t pending, of_children;
    sigpending(&pending);
    copy = -1;
    error = ECHILD; /* if the go-between is killed */
    pid_t go_between = vfork();
    if (go_between == 0) {
        pid_t pid = fork();
        if (pid == 0) return PyLong_FromLong(0);
        copy = pid;
        error = errno;
        _exit(0);
    }
    if (go_between < 0) return PyErr_SetFromErrno(PyExc_OSError);
    waitpid(go_between, NULL, 0);
    if (!sigismember(&pending, SIGCHLD)) { /* the script must not hear of a child that it never had */
        sigemptyset(&of_children);
        sigaddset(&of_children, SIGCHLD);
        sigtimedwait(&of_children, NULL, &(struct timespec){0});
    }
    errno = error;
    return copy < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(copy);
}

static int add_library(struct dl_phdr_info *library, size_t size, void *list) {
    PyObject *path = PyUnicode_DecodeFSDefault(library->dlpi_name);
    int failed = !path || PyList_Append(list, path) < 0;
    Py_XDECREF(path);
    return failed;
}

static PyObject *loaded_libraries(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(0);
    if (list && dl_iterate_phdr(add_library, list)) Py_CLEAR(list);
    return list;
}

/* A hook in Python would be called for every id() and every frame, and slow a script down. Each
 * CPython since 3.8 exports this function, but the stable ABI leaves it out. So it is looked up,
 * and a Python without it can still load this module. */
#define ADD_AUDIT_HOOK "PySys_AddAuditHook"

static int on_audit_event(const char *event, PyObject *args, void *handlers) {
    /* Most events are of no interest, so their first letters are tested before the lookup. */
    bool may_matter = !strcmp(event, "open") || !strncmp(event, "os.", 3) ||
                      !strncmp(event, "_thread.", 8) || !strncmp(event, "subprocess.", 11) ||
                      !strncmp(event, "sqlite3.", 8);
    PyObject *handler = may_matter ? PyDict_GetItemString(handlers, event) : NULL;
    PyObject *result = handler ? PyObject_CallObject(handler, args) : NULL;
    Py_XDECREF(result);
    return handler && !result ? -1 : 0;
}

static PyObject *watch_audit_events(PyObject *module, PyObject *handlers) {
    int (*add_hook)(int (*)(const char *, PyObject *, void *), void *);
    if (!(*(void **)&add_hook = dlsym(RTLD_DEFAULT, ADD_AUDIT_HOOK)))
        return PyErr_Format(PyExc_RuntimeError, "scripts need a Python that has " ADD_AUDIT_HOOK);
    return add_hook(on_audit_event, Py_NewRef(handlers)) < 0 ? NULL : Py_NewRef(Py_None);
}

PyMethodDef process_functions[] = {
    METHOD("fork_orphan", fork_orphan, METH_NOARGS),
    METHOD("loaded_libraries", loaded_libraries, METH_NOARGS),
    METHOD("watch_audit_events", watch_audit_events, METH_O),
    {0},
};
