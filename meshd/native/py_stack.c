/* The frames of a program.c, with their lines: when it crashes, and when the daemon asks.
 * All of it runs in signal handlers, so the lines are looked up by another process, addr2line. */
#include "binding.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_FRAMES 96
#define MAX_SHOWN 24
#define MAX_GAP 4 /* between two of the program's frames, as in qsort */
#define MAX_COPIES 64
#define INTERRUPTED_FRAME 3 /* after write_frames, the handler, and the kernel's way back */
#define HANDLER_STACK_BYTES (128 << 10)

static struct {
    char path[LIBRARY_PATH_BYTES];
    uintptr_t size, bases[MAX_COPIES]; /* a replay loads one copy for each rank */
    unsigned loads;
} program;

static int stack_fd = -1;

static void spell_in_hex(uintptr_t number, char text[17]) {
    for (int at = 15; at >= 0; at--, number >>= 4) text[at] = "0123456789abcdef"[number & 15];
    text[16] = 0;
}

/* Within the nearest copy below it. */
static uintptr_t offset_of(uintptr_t address) {
    uintptr_t offset = UINTPTR_MAX;
    for (int copy = 0; copy < MAX_COPIES; copy++)
        if (address - program.bases[copy] < offset) offset = address - program.bases[copy];
    return offset;
}

static __attribute__((noinline)) void write_frames(int fd) {
    if (!program.size) return;
    void *frames[MAX_FRAMES];
    char offsets[MAX_SHOWN][17], *words[MAX_SHOWN + 4] = {"addr2line", "-fipe", program.path};
    int shown = 0, last = MAX_FRAMES;
    /* One frame at a time, since a greenlet's stack soon ends in another's, where unwinding crashes. */
    for (int at = 0; at < MAX_FRAMES && at <= last + MAX_GAP && shown < MAX_SHOWN; at++) {
        if (backtrace(frames, at + 1) <= at) break;
        /* A return address lies just past its call. */
        uintptr_t offset = offset_of((uintptr_t)frames[at] - (at != INTERRUPTED_FRAME));
        if (offset < program.size) {
            spell_in_hex(offset, offsets[shown]);
            words[3 + shown] = offsets[shown];
            shown++;
            last = at;
        }
    }
    pid_t child = shown ? vfork() : -1;
    if (child == 0) {
        dup2(fd, STDOUT_FILENO);
        execvp(words[0], words);
        _exit(127);
    }
    int status = 0;
    if (child > 0 && waitpid(child, &status, 0) == child && status) {
        static const char lack[] = "(install binutils, whose addr2line finds the lines)\n";
        (void)!write(fd, lack, sizeof lack - 1);
    }
}

static void on_crash(int signal) {
    static const char head[] = "The program crashed in:\n";
    (void)!write(STDERR_FILENO, head, sizeof head - 1);
    write_frames(STDERR_FILENO);
    raise(signal); /* its handler has been reset, so this ends the process once we return */
}

static void on_question(int signal) {
    int error = errno;
    write_frames(stack_fd);
    (void)!write(stack_fd, "", 1);
    errno = error;
}

void watch_program(void *library, int fd, const char *path) {
    struct link_map *map;
    struct stat file;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map) || fstat(fd, &file)) return;
    backtrace(&(void *){0}, 1); /* its first call loads a library, which a handler must not */
    snprintf(program.path, sizeof program.path, "%s", path);
    program.bases[program.loads++ % MAX_COPIES] = map->l_addr;
    program.size = (uintptr_t)file.st_size;

    static char handler_stack[HANDLER_STACK_BYTES]; /* the program may have used up its own */
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
    struct sigaction was, ours = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK | SA_RESETHAND};
    if (sigaction(SIGSEGV, NULL, &was) || was.sa_handler != SIG_DFL) return; /* as a sanitizer's */
    sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, NULL);
    for (size_t at = 0; at < sizeof crashes / sizeof *crashes; at++)
        sigaction(crashes[at], &ours, NULL);
}

static PyObject *end_stack_on(PyObject *module, PyObject *args) {
    int signal;
    if (!PyArg_ParseTuple(args, "ii", &signal, &stack_fd)) return NULL;
    struct sigaction ours = {.sa_handler = on_question, .sa_flags = SA_RESTART};
    if (sigaction(signal, &ours, NULL)) return PyErr_SetFromErrno(PyExc_OSError);
    return Py_NewRef(Py_None);
}

PyMethodDef stack_functions[] = {
    METHOD("end_stack_on", end_stack_on, METH_VARARGS),
    {0},
};
