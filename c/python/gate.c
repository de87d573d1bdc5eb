/* How a detached thread gets into the interpreter, and why it cannot at exit.
 *
 * Attaching to an interpreter that is being torn down crashes or hangs. Every attach goes through
 * a gate, which an atexit hook closes before waiting for the threads inside. From then on a
 * detached release that would cross 2->1 leaks, and an upgrade that must attach fails.
 *
 * Entering threads race with the one that closes. They count themselves and then look, and it
 * closes and then counts, so one side always sees the other. */
#include "interpreter.h"

/* A thread still inside after this long is in a finalizer that blocks. It is then no different
 * from a daemon thread, which CPython stops by itself. */
#define EXIT_WAIT_SECONDS 2.0

static _Atomic bool closed;
static POBJ_THREAD_LOCAL size_t own_entries;

/* The entries of all threads. Each detached destructor passes through, so the count is spread. */
enum { LANES = 32 };
static struct {
    _Alignas(128) _Atomic size_t inside;
} lanes[LANES];

static _Atomic size_t *own_lane(void)
{
    return &lanes[pobj_hash_address(&own_entries) % LANES].inside;
}

bool pobj_host_attached(void) { return is_attached(); }

bool gate_is_open(void) { return !atomic_load(&closed); }

bool gate_enter(void)
{
    if (!gate_is_open())
        return false;
    /* Count first, then look: close_gate does the two in the other order. */
    atomic_fetch_add(own_lane(), 1);
    if (!gate_is_open() || Py_IsFinalizing()) {
        atomic_fetch_sub(own_lane(), 1);
        return false;
    }
    own_entries++;
    return true;
}

void gate_leave(void)
{
    POBJ_ASSERT(own_entries > 0);
    own_entries--;
    atomic_fetch_sub(own_lane(), 1);
}

bool attach(attachment *ticket)
{
    *ticket = (attachment){.entered = !is_attached()};
    if (!ticket->entered)
        return true;
    if (!gate_enter())
        return false;
    POBJ_PAUSE("gate: entered");
    ticket->state = PyGILState_Ensure();
    return true;
}

void detach(attachment *ticket)
{
    if (!ticket->entered)
        return;
    PyGILState_Release(ticket->state);
    gate_leave();
}

int wait_until(bool (*done)(uint64_t), uint64_t arg, double seconds)
{
    POBJ_ASSERT_ATTACHED();
    double start = pobj_clock();
    while (!done(arg)) {
        if (pobj_clock() - start >= seconds)
            return 0;
        Py_BEGIN_ALLOW_THREADS
        pobj_sleep(50);
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals() < 0)
            return -1;
    }
    return 1;
}

static bool others_have_left(uint64_t own)
{
    size_t inside = 0;
    for (size_t i = 0; i < LANES; i++)
        inside += atomic_load(&lanes[i].inside);
    return inside <= own;
}

static PyObject *close_gate(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(ignored))
{
    pobj_deferred_run(gate_is_open);
    atomic_store(&closed, true);
    if (wait_until(others_have_left, own_entries, EXIT_WAIT_SECONDS) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static void after_fork_in_child(void)
{
    for (size_t i = 0; i < LANES; i++)
        atomic_store(&lanes[i].inside, 0);
    atomic_store(own_lane(), own_entries);
}

int register_callback(const char *module, const char *owner, const char *method,
                      PyMethodDef *function)
{
    PyObject *target = PyImport_ImportModule(module);
    if (target && owner)
        Py_SETREF(target, PyObject_GetAttrString(target, owner));
    PyObject *result =
        target ? PyObject_CallMethod(target, method, "N", PyCFunction_New(function, NULL)) : NULL;
    Py_XDECREF(target);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

int gate_setup(void)
{
    static PyMethodDef hook = {"pyobjpreserve_close_gate", close_gate, METH_NOARGS, NULL};
    if (pobj_watch_forks() != 0 || pobj_on_fork(NULL, NULL, after_fork_in_child) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    return register_callback("atexit", NULL, "register", &hook);
}
