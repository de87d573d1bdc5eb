/* Whether ops are recorded, and what else is switched on, for one thread or asyncio task.
 *
 * The mode is in a context variable, which gives each task its own. A new thread may inherit its
 * parent's variables, so a mode also names its thread, and any other thread starts afresh.
 *
 * Python code can be interrupted between any two steps. So each change, and each way back, is one
 * call of a function here. Only its own thread changes a mode, so nothing races. */
#include "base.h"

typedef struct {
    PyObject_HEAD
    uint64_t thread;
    mode_flags flags;
    PyObject *state; /* Python's, or NULL */
    PyObject *outer; /* None, or the innermost with block: (the grad flag before it, the next, its
                        layer) */
} Mode;

POBJ_THREAD_LOCAL PyObject *running_layer;
static POBJ_THREAD_LOCAL uint64_t installs; /* of a mode, by this thread */
static PyObject *variable, *enabled_attribute;

static int mode_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Mode *)self)->state);
    Py_VISIT(((Mode *)self)->outer);
    return 0;
}

static void mode_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Mode *)self)->state);
    Py_XDECREF(((Mode *)self)->outer);
    PyObject_GC_Del(self);
}

PyTypeObject Mode_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.tensor._native.Mode",
    .tp_basicsize = sizeof(Mode),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = mode_traverse,
    .tp_dealloc = mode_dealloc,
};

int mode_setup(void)
{
    if (PyType_Ready(&Mode_Type) < 0)
        return -1;
    variable = PyContextVar_New("pyobjpreserve.tensor.mode", NULL);
    enabled_attribute = variable ? PyUnicode_InternFromString("_enabled") : NULL;
    return enabled_attribute ? 0 : -1;
}

static Mode *install_mode(mode_flags flags, PyObject *state, PyObject *outer)
{
    Mode *mode = (Mode *)PyType_GenericAlloc(&Mode_Type, 0);
    if (!mode)
        return NULL;
    mode->thread = PyThreadState_Get()->id;
    mode->flags = flags;
    mode->state = Py_XNewRef(state);
    mode->outer = Py_NewRef(outer);
    installs++;
    PyObject *token = PyContextVar_Set(variable, (PyObject *)mode);
    if (!token)
        Py_CLEAR(mode);
    Py_XDECREF(token);
    return mode;
}

static Mode *current_mode(void)
{
    PyObject *found;
    if (PyContextVar_Get(variable, NULL, &found) < 0)
        return NULL;
    if (found && Py_IS_TYPE(found, &Mode_Type) &&
        ((Mode *)found)->thread == PyThreadState_Get()->id)
        return (Mode *)found;
    Py_XDECREF(found);
    return install_mode((mode_flags){.grad = true}, NULL, Py_None);
}

int read_mode(mode_flags *flags)
{
    Mode *mode = current_mode();
    if (!mode)
        return -1;
    *flags = mode->flags;
    Py_DECREF(mode);
    return 0;
}

int report_read(PyObject *tensor, int how)
{
    mode_flags flags;
    if (read_mode(&flags) < 0)
        return -1;
    PyObject *args[] = {tensor, how == READ_AS_VALUES ? Py_True : Py_False};
    PyObject *result = flags.watched ? call_policy(POLICY_READ, args, 2) : Py_None;
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* No other task runs during a plain call, so it can change the mode in place, which is several
 * times cheaper than setting the variable twice. */
PyObject *call_in_mode(bool grad, PyObject *function, PyObject *const *args, size_t count,
                       PyObject *keywords)
{
    Mode *mode = current_mode();
    if (!mode)
        return NULL;
    bool before = mode->flags.grad;
    uint64_t installed = installs;
    mode->flags.grad = grad;
    PyObject *result = keywords && PyDict_Check(keywords)
                           ? PyObject_VectorcallDict(function, args, count, keywords)
                           : PyObject_Vectorcall(function, args, count, keywords);
    mode->flags.grad = before;
    if (installs == installed) {
        Py_DECREF(mode);
        return result;
    }

    PyObject *error = PyErr_GetRaisedException();
    Mode *after = current_mode();
    if (after && after->flags.grad != before) /* the call installed a mode of its own */
        Py_SETREF(after, install_mode((mode_flags){before, after->flags.watched}, after->state,
                                      after->outer));
    if (!after)
        Py_CLEAR(result);
    if (error)
        PyErr_SetRaisedException(error);
    Py_XDECREF(after);
    Py_DECREF(mode);
    return result;
}

static PyObject *call_with_grad(PyObject *Py_UNUSED(module), PyObject *const *args,
                                Py_ssize_t count, PyObject *keywords)
{
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "call_with_grad() needs a flag and a function");
    return call_in_mode(args[0] == Py_True, args[1], args + 2, (size_t)count - 2, keywords);
}

static PyObject *get_mode(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    Mode *mode = current_mode();
    PyObject *state = mode ? Py_NewRef(mode->state ? mode->state : Py_None) : NULL;
    Py_XDECREF(mode);
    return state;
}

/* This and the next consume the present mode. */
static PyObject *replace_mode(Mode *mode, mode_flags flags, PyObject *state, PyObject *outer)
{
    Py_SETREF(mode, install_mode(flags, state, outer));
    Py_XDECREF(mode);
    return mode ? Py_None : NULL;
}

static PyObject *replace_grad_state(Mode *mode, PyObject *pair)
{
    if (!PyTuple_CheckExact(pair) || PyTuple_GET_SIZE(pair) < 2) {
        Py_DECREF(mode);
        return PyErr_Format(PyExc_TypeError, "expected what get_grad() gave");
    }
    mode_flags flags = {PyTuple_GET_ITEM(pair, 0) == Py_True, mode->flags.watched};
    return replace_mode(mode, flags, mode->state, PyTuple_GET_ITEM(pair, 1));
}

static PyObject *set_state(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Mode *mode = check_count("set_state", count, 2) ? current_mode() : NULL;
    return mode ? replace_mode(mode, (mode_flags){mode->flags.grad, args[1] == Py_True}, args[0],
                               mode->outer)
                : NULL;
}

static PyObject *grad_state_of(const Mode *mode)
{
    return PyTuple_Pack(2, mode->flags.grad ? Py_True : Py_False, mode->outer);
}

static PyObject *get_grad(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    Mode *mode = current_mode();
    PyObject *pair = mode ? grad_state_of(mode) : NULL;
    Py_XDECREF(mode);
    return pair;
}

static PyObject *set_grad_state(PyObject *Py_UNUSED(module), PyObject *pair)
{
    Mode *mode = current_mode();
    return mode ? replace_grad_state(mode, pair) : NULL;
}

static PyObject *switch_exit(PyObject *Py_UNUSED(self), PyObject *const *Py_UNUSED(args),
                             Py_ssize_t Py_UNUSED(count))
{
    Mode *mode = current_mode();
    if (mode && mode->outer != Py_None)
        return replace_grad_state(mode, mode->outer);
    Py_XDECREF(mode); /* there is no open block if a generator is being closed on another thread */
    return mode ? Py_None : NULL;
}

static PyObject *switch_enter(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *enabled = PyObject_GetAttr(self, enabled_attribute);
    Mode *mode = enabled ? current_mode() : NULL;
    PyObject *outer = mode ? PyTuple_Pack(3, mode->flags.grad ? Py_True : Py_False, mode->outer,
                                          running_layer ? running_layer : Py_None)
                           : NULL;
    bool entered = outer && replace_mode((Mode *)Py_NewRef(mode),
                                         (mode_flags){enabled == Py_True, mode->flags.watched},
                                         mode->state, outer);
    Py_XDECREF(outer);
    Py_XDECREF(mode);
    Py_XDECREF(enabled);
    /* A signal that has come meanwhile would be raised next, before the block is sure to exit. */
    if (entered && PyErr_CheckSignals() < 0) {
        PyObject *error = PyErr_GetRaisedException();
        switch_exit(self, NULL, 0);
        PyErr_SetRaisedException(error);
        return NULL;
    }
    return entered ? Py_NewRef(self) : NULL;
}

static PyMethodDef switch_methods[] = {
    {"__enter__", switch_enter, METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(switch_exit), METH_FASTCALL, NULL},
    {0},
};

PyTypeObject GradSwitch_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.tensor._native.GradSwitch",
    .tp_basicsize = sizeof(PyObject),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_methods = switch_methods,
};

static PyObject *is_grad_enabled(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    mode_flags flags;
    return read_mode(&flags) < 0 ? NULL : PyBool_FromLong(flags.grad);
}

PyMethodDef mode_functions[] = {
    {"call_with_grad", AS_METHOD(call_with_grad), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"get_state", get_mode, METH_NOARGS, NULL},
    {"set_state", AS_METHOD(set_state), METH_FASTCALL, NULL},
    {"get_grad", get_grad, METH_NOARGS, NULL},
    {"set_grad", set_grad_state, METH_O, NULL},
    {"is_grad_enabled", is_grad_enabled, METH_NOARGS,
     "is_grad_enabled()\n--\n\nWhether ops on this thread or task are recorded."},
    {0},
};
