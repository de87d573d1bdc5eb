/* The thread that carries out deferred releases, and drain().
 *
 * Py_AddPendingCall would not do: it waits for the main thread, which may be blocked. The thread
 * polls, so that a release costs no system call, and ends when idle, so that a quiet process has no
 * extra thread for os.fork() to warn about.
 *
 * Any thread may start the drain thread while it is resigning; the order of their two steps, noted
 * below, leaves no work behind. */
#include "interpreter.h"

enum { POLL_MICROSECONDS = 1000, IDLE_POLLS = 10, STACK_BYTES = 8 << 20, MOST_EXTRA_THREADS = 8 };

static _Atomic bool running, collection_wanted;
static _Atomic unsigned extra_threads;
static POBJ_THREAD_LOCAL bool is_drain_thread;
/* Held across fork(): one inside glibc's pthread_create leaves the child a double free. */
static pobj_lock starting;

static bool has_work(void) { return pobj_deferred_pending() || atomic_load(&collection_wanted); }

static void drain_thread(void)
{
    is_drain_thread = true;
    for (int idle = 0; gate_is_open(); idle++) {
        attachment ticket;
        if (has_work() && attach(&ticket)) {
            pobj_deferred_run(gate_is_open);
            if (atomic_exchange(&collection_wanted, false))
                PyGC_Collect();
            detach(&ticket);
            idle = 0;
        } else if (idle >= IDLE_POLLS) {
            POBJ_PAUSE("drain: about to resign");
            /* Resign first, then look: pobj_defer pushes first, then looks at `running`. */
            atomic_store(&running, false);
            if (!has_work() || Py_IsFinalizing() || atomic_exchange(&running, true))
                break;
        }
        pobj_sleep(POLL_MICROSECONDS);
    }
}

static void extra_thread(void)
{
    attachment ticket;
    uint32_t epoch = atomic_load(&pobj_fork_epoch);
    if (attach(&ticket)) {
        while (pobj_deferred_pending() && gate_is_open())
            pobj_deferred_run(gate_is_open);
        detach(&ticket);
    }
    if (epoch == atomic_load(&pobj_fork_epoch))
        atomic_fetch_sub(&extra_threads, 1);
}

static POBJ_COLD bool start_thread(void (*run)(void))
{
    pobj_lock_take(&starting);
    POBJ_PAUSE("drain: starting");
    bool started = pobj_thread_start(run, STACK_BYTES); /* it runs finalizers */
    pobj_lock_drop(&starting);
    return started;
}

void pobj_host_wake(void)
{
    if (atomic_load(&running) || !gate_is_open() || atomic_exchange(&running, true))
        return;
    if (!start_thread(drain_thread)) /* the next release, collection or drain() will do the work */
        atomic_store(&running, false);
}

bool drain_add_thread(void)
{
    if (atomic_fetch_add(&extra_threads, 1) < MOST_EXTRA_THREADS && start_thread(extra_thread))
        return true;
    atomic_fetch_sub(&extra_threads, 1);
    return false;
}

void drain_collect_soon(bool wanted)
{
    atomic_store(&collection_wanted, wanted);
    if (wanted)
        pobj_host_wake();
}

static void before_fork(void) { pobj_lock_take(&starting); }
static void after_fork(void) { pobj_lock_drop(&starting); }

static void after_fork_in_child(void)
{
    atomic_store(&running, is_drain_thread);
    atomic_store(&extra_threads, 0);
    after_fork();
}

int drain_setup(void)
{
    if (pobj_on_fork(before_fork, after_fork, after_fork_in_child) == 0)
        return 0;
    PyErr_NoMemory();
    return -1;
}

static PyObject *drain(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"timeout", NULL};
    double timeout = 2.0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|d:drain", keywords, &timeout))
        return NULL;
    if (!(timeout >= 0))
        return PyErr_Format(PyExc_ValueError, "drain() needs a timeout of zero seconds or more");
    if (!gate_is_open())
        Py_RETURN_FALSE;
    int settled = wait_until(pobj_deferred_settled, pobj_deferred_run(gate_is_open), timeout);
    return settled < 0 ? NULL : PyBool_FromLong(settled);
}

PyMethodDef drain_functions[] = {
    {"drain", AS_METHOD(drain), METH_VARARGS | METH_KEYWORDS,
     "drain(timeout=2.0)\n--\n\n"
     "Finish the releases that detached threads have deferred.\n\n"
     "Waits up to timeout seconds for those that another thread has begun, and returns whether\n"
     "all are finished."},
    {0},
};
