/* System calls that Python lacks when it was built against an old C library, as conda's is.
 * The numbers are part of the kernel's ABI, and are the same on x86-64 and 64-bit Arm. */
#include "binding.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef F_ADD_SEALS
#define F_ADD_SEALS 1033
#define F_SEAL_SEAL 1
#define F_SEAL_SHRINK 2
#endif
#ifndef MFD_CLOEXEC
#define MFD_CLOEXEC 1
#define MFD_ALLOW_SEALING 2
#endif

static PyObject *number_or_error(long result) {
    return result < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(result);
}

static PyObject *create_memfd(PyObject *module, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    long fd = syscall(SYS_memfd_create, name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && fcntl((int)fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        close((int)fd);
        return NULL;
    }
    return number_or_error(fd);
}

static PyObject *open_pidfd(PyObject *module, PyObject *args) {
    int pid;
    if (!PyArg_ParseTuple(args, "i", &pid)) return NULL;
    return number_or_error(syscall(SYS_pidfd_open, pid, 0));
}

static PyObject *become_subreaper(PyObject *module, PyObject *no_args) {
    if (prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

PyMethodDef system_functions[] = {
    METHOD("create_memfd", create_memfd, METH_VARARGS),
    METHOD("open_pidfd", open_pidfd, METH_VARARGS),
    METHOD("become_subreaper", become_subreaper, METH_NOARGS),
    {0},
};
