/* Linked into the test build of the runtime: its pause points and its allocation faults, and the
 * module that controls them. */
#include "../../c/python/runtime.h"

/* ---- Pause points: the first thread to reach the armed one waits there until it is resumed ----
 */

enum { IDLE, ARMED, PAUSED };

static _Atomic int state;
static _Atomic(const char *) armed_point;

void pobj_test_pause(const char *point)
{
    int armed = ARMED;
    if (state != ARMED || strcmp(point, armed_point) != 0 ||
        !atomic_compare_exchange_strong(&state, &armed, PAUSED))
        return;
    PyThreadState *saved = is_attached() ? PyEval_SaveThread() : NULL;
    while (state == PAUSED)
        pobj_sleep(100);
    if (saved)
        PyEval_RestoreThread(saved);
}

static PyObject *arm(PyObject *Py_UNUSED(module), PyObject *point)
{
    armed_point = PyUnicode_AsUTF8(Py_NewRef(point)); /* kept for good */
    if (!atomic_load(&armed_point))
        return NULL;
    state = ARMED;
    Py_RETURN_NONE;
}

static PyObject *is_paused(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(state == PAUSED);
}

static PyObject *resume(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    state = IDLE;
    Py_RETURN_NONE;
}

/* ---- Allocation faults, in the core and in the interpreter's allocators alike ---- */

static _Thread_local long countdown; /* the allocation that takes it to zero fails */

bool pobj_test_allocation_fails(void) { return countdown > 0 && --countdown == 0; }

static void *faulty_malloc(void *context, size_t size)
{
    PyMemAllocatorEx *real = context;
    return pobj_test_allocation_fails() ? NULL : real->malloc(real->ctx, size);
}

static void *faulty_calloc(void *context, size_t count, size_t size)
{
    PyMemAllocatorEx *real = context;
    return pobj_test_allocation_fails() ? NULL : real->calloc(real->ctx, count, size);
}

static void *faulty_realloc(void *context, void *block, size_t size)
{
    PyMemAllocatorEx *real = context;
    return pobj_test_allocation_fails() ? NULL : real->realloc(real->ctx, block, size);
}

static void plain_free(void *context, void *block)
{
    PyMemAllocatorEx *real = context;
    real->free(real->ctx, block);
}

/* failing(n, function, args, in_python=True) calls it with the nth allocation failing. Returns
 * whether there were that many, and the result or the exception. The process must have one thread.
 */
static PyObject *failing(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const PyMemAllocatorDomain domains[] = {PYMEM_DOMAIN_MEM, PYMEM_DOMAIN_OBJ};
    PyMemAllocatorEx real[2];
    PyObject *function, *arguments;
    long nth;
    int in_python = 1;
    if (!PyArg_ParseTuple(args, "lOO!|p", &nth, &function, &PyTuple_Type, &arguments, &in_python))
        return NULL;
    for (int i = 0; in_python && i < 2; i++) {
        PyMem_GetAllocator(domains[i], &real[i]);
        PyMem_SetAllocator(domains[i], &(PyMemAllocatorEx){&real[i], faulty_malloc, faulty_calloc,
                                                           faulty_realloc, plain_free});
    }
    countdown = nth;
    PyObject *result = PyObject_Call(function, arguments, NULL);
    bool fired = countdown == 0;
    countdown = 0;
    for (int i = 0; in_python && i < 2; i++)
        PyMem_SetAllocator(domains[i], &real[i]);
    return Py_BuildValue("NN", PyBool_FromLong(fired),
                         result ? result : PyErr_GetRaisedException());
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "hooks",
    .m_methods = (PyMethodDef[]){{"arm", arm, METH_O, NULL},
                                 {"is_paused", is_paused, METH_NOARGS, NULL},
                                 {"resume", resume, METH_NOARGS, NULL},
                                 {"failing", failing, METH_VARARGS, NULL},
                                 {0}},
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}},
};

PyMODINIT_FUNC PyInit_hooks(void) { return PyModuleDef_Init(&definition); }
