/* Holds Ctrl-C back from the start of a commit until the call that made it has returned.
 *
 * Python runs a signal's handler between any two bytecodes of the main thread, so the signal must
 * not reach Python at all. For that time SIGINT has the handler below in place of its own. */
#include "binding.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

/* A Ctrl-C this long after the first is let through, so that a call that hangs can be ended. It
 * goes to the usual handler, which need not be Python's: with SIG_DFL, PyErr_SetInterruptEx would
 * ignore it or, in a thread without the GIL, crash. */
#define PATIENCE_MS 2000

static unsigned long main_thread;
static bool in_call; /* the main thread is inside a transaction */
static enum { PASSING, HOLDING, RETURNING } state;
static struct sigaction usual;
static atomic_llong held_since; /* in milliseconds, or 0 */

static void hold(int number) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    long long now = 1 + t.tv_sec * 1000LL + t.tv_nsec / 1000000, first = 0;
    if (atomic_compare_exchange_strong(&held_since, &first, now) || now - first <= PATIENCE_MS)
        return;
    sigaction(number, &usual, NULL);
    raise(number);
}

static void stop_holding(bool deliver) {
    struct sigaction found;
    if (state == PASSING) return;
    state = PASSING;
    sigaction(SIGINT, &usual, &found);
    if (found.sa_handler != hold) sigaction(SIGINT, &found, NULL); /* it was changed meanwhile */
    if (atomic_exchange(&held_since, 0) && deliver) raise(SIGINT);
}

/* Python checks for signals as a call returns, before the caller has stored the result, and runs
 * pending calls just after that check. So a signal that this pending call raises is handled at the
 * next check, when the caller has its result. */
static int after_return(void *Py_UNUSED(unused)) {
    if (state == RETURNING) stop_holding(true);
    return 0;
}

bool on_main_thread(void) {
    return PyThread_get_thread_ident() == main_thread;
}

void hold_interrupts(void) {
    static const struct sigaction holding = {.sa_handler = hold, .sa_flags = SA_ONSTACK};
    if (!in_call || !on_main_thread()) return;
    if (state == PASSING) sigaction(SIGINT, &holding, &usual);
    state = HOLDING;
}

int begin_commit(void) {
    hold_interrupts();
    return PyErr_CheckSignals();
}

PyObject *call_uninterrupted(PyObject *function, PyObject *argument) {
    bool releases = on_main_thread() && state != HOLDING;
    PyObject *result = begin_commit() < 0 ? NULL : PyObject_CallOneArg(function, argument);
    if (releases) stop_holding(true);
    return result;
}

void interrupts_enter_call(void) {
    if (on_main_thread()) in_call = true;
}

void interrupts_leave_call(void) {
    if (!on_main_thread()) return;
    in_call = false;
    if (state != HOLDING) return;
    state = RETURNING;
    if (PyErr_Occurred()) /* one KeyboardInterrupt answers every Ctrl-C so far */
        stop_holding(!PyErr_ExceptionMatches(PyExc_KeyboardInterrupt));
    else if (Py_AddPendingCall(after_return, NULL) < 0)
        stop_holding(true);
}

/* The thread that forked is the child's main thread, and the parent's will never return. */
static void after_fork(void) {
    if (on_main_thread()) return;
    main_thread = PyThread_get_thread_ident();
    in_call = false;
    stop_holding(false);
}

int interrupts_init(void) {
    PyObject *threading = PyImport_ImportModule("threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident) main_thread = PyLong_AsUnsignedLong(ident);
    if (ident && pthread_atfork(NULL, NULL, after_fork) != 0) PyErr_NoMemory();
    Py_XDECREF(ident);
    Py_XDECREF(thread);
    Py_XDECREF(threading);
    return PyErr_Occurred() ? -1 : 0;
}
