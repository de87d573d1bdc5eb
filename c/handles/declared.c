/* The object that bind.function and bind.constructor give: a method descriptor with no Python
 * frame. It only unpacks a description that bind/_declaration.py has checked, and never changes
 * afterwards, so any threads may call it at once. */
#include "declared.h"

/* For PyArg_ParseTuple: a borrowed object, or NULL for None. */
static int optional(PyObject *value, void *place)
{
    *(PyObject **)place = value == Py_None ? NULL : value;
    return 1;
}

static int unpack(Function *self, PyObject *description)
{
    PyObject *parameters, *outputs;
    if (!PyArg_ParseTuple(description, "UOO&O&O&O&OO&iipppO!O!", &self->name, &self->function,
                          optional, &self->check, optional, &self->combine, optional, &self->keep,
                          optional, &self->let_go, &self->not_called, optional, &self->constructs,
                          &self->fewest, &self->most, &self->locks, &self->is_reentrant,
                          &self->is_free, &PyTuple_Type, &parameters, &PyTuple_Type, &outputs))
        return -1;
    self->parameter_count = (int)PyTuple_GET_SIZE(parameters) - 1;
    self->output_count = (int)PyTuple_GET_SIZE(outputs);
    self->parameters = pobj_alloc_zeroed((size_t)self->parameter_count + 1, sizeof(parameter));
    self->outputs = pobj_alloc_zeroed((size_t)self->output_count, sizeof(output));
    if (!self->parameters || !self->outputs)
        return PyErr_NoMemory(), -1;
    for (int i = 0; i <= self->parameter_count; i++) {
        parameter *each = &self->parameters[i];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(parameters, i), "iO&piO&O&", &each->role, optional,
                              &each->cls, &each->is_optional, &each->forms, optional, &each->make,
                              optional, &each->null))
            return -1;
        self->needs_more |= each->role >= ROLE_OUT;
        self->reads_new |= each->role == ROLE_CONSUMED;
    }
    for (int i = 0; i < self->output_count; i++) {
        output *each = &self->outputs[i];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(outputs, i), "iiO&O&O&", &each->cell, &each->kind,
                              optional, &each->target, optional, &each->owner, optional,
                              &each->wrap))
            return -1;
        self->makes_handle |= is_new(each);
        self->gives_handle |= each->kind > RESULT_CALL;
        self->needs_more |= each->owner && each->owner != Py_Ellipsis;
    }
    self->needs_more |= !self->is_reentrant;
    self->reads_new |= self->check || self->keep || self->output_count > 1;
    self->is_plain = !self->check && !self->let_go && self->outputs[0].cell < 0 &&
                     self->outputs[0].kind == RESULT_PLAIN;
    /* Interned for good, so that a handle can remember its last call without a count. */
    PyUnicode_InternInPlace((Py_INCREF(self->name), &self->name));
    return (self->caller = PyUnicode_AsUTF8(self->name)) ? 0 : -1;
}

static PyObject *declare(PyObject *Py_UNUSED(module), PyObject *description)
{
    Function *self = (Function *)PyType_GenericAlloc(&Function_Type, 0);
    if (!self)
        return NULL;
    self->vectorcall = call_declared;
    self->description = Py_NewRef(description);
    if (unpack(self, description) < 0)
        Py_CLEAR(self);
#if PY_VERSION_HEX >= 0x030E0000
    else /* or every thread that calls it would write to this one count */
        PyUnstable_Object_EnableDeferredRefcount((PyObject *)self);
#endif
    return (PyObject *)self;
}

PyMethodDef declared_functions[] = {{"declare", declare, METH_VARARGS, NULL}, {0}};

static PyObject *init_name;

/* A new reference to the class's __init__, if that is all there is to calling it. */
static Function *sole_constructor(PyTypeObject *cls)
{
    Function *init = (Function *)_PyType_LookupRef(cls, init_name);
    if (init && Py_IS_TYPE(init, &Function_Type) && init->constructs &&
        cls->tp_new == Wrapper_Type.tp_new &&
        (cls == init->constructs || PyType_IsSubtype(cls, init->constructs)))
        return init;
    Py_XDECREF(init);
    return NULL;
}

static PyObject *construct(PyObject *cls, PyObject *const *args, size_t count, PyObject *names)
{
    Function *init = names ? NULL : sole_constructor((PyTypeObject *)cls);
    if (!init)
        return call_as_usual(cls, args, PyVectorcall_NARGS(count), names);
    PyObject *self = wrapper_create((PyTypeObject *)cls), *done = NULL;
    if (self && !is_handle(self))
        PyErr_Format(PyExc_TypeError, "%s() must be called on a Handle", init->caller);
    else if (self)
        done = run_call(init, self, args, PyVectorcall_NARGS(count));
    Py_DECREF(init);
    if (!done)
        Py_CLEAR(self);
    Py_XDECREF(done);
    return self;
}

void shorten_construction(PyTypeObject *cls)
{
    Function *init = Py_IS_TYPE(cls, &PyType_Type) ? sole_constructor(cls) : NULL;
    if (init)
        cls->tp_vectorcall = construct;
    Py_XDECREF(init);
}

int declared_setup(void) { return (init_name = PyUnicode_InternFromString("__init__")) ? 0 : -1; }

PyObject *bind_to_instance(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(cls))
{
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

/* The class gets a function of its own, which checks `self` and has the attribute's name. */
static PyObject *set_name(PyObject *self, PyObject *args)
{
    PyObject *cls, *name;
    if (!PyArg_ParseTuple(args, "O!U:__set_name__", &PyType_Type, &cls, &name))
        return NULL;
    PyObject *method = PyObject_CallMethod(self, "_as_method", "OO", cls, name);
    int status = method ? PyType_Type.tp_setattro(cls, name, method) : -1;
    Py_XDECREF(method);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *function_repr(PyObject *self)
{
    return PyUnicode_FromFormat("<declared function %U>", ((Function *)self)->name);
}

/* It has no tp_clear, as a tuple has none: a `free` in garbage must still work. */
static int function_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Function *)self)->dict);
    Py_VISIT(((Function *)self)->description);
    return 0;
}

static void function_dealloc(PyObject *object)
{
    Function *self = (Function *)object;
    PyObject_GC_UnTrack(self);
    PyObject_ClearWeakRefs(object);
    Py_XDECREF(self->dict);
    Py_XDECREF(self->description);
    free(self->parameters);
    free(self->outputs);
    PyObject_GC_Del(self);
}

PyGetSetDef dict_getsets[] = {
    {"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL},
    {0},
};

PyTypeObject Function_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Function",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_MANAGED_WEAKREF |
                Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Function, vectorcall),
    .tp_dictoffset = offsetof(Function, dict),
    .tp_descr_get = bind_to_instance,
    .tp_repr = function_repr,
    .tp_methods = (PyMethodDef[]){{"__set_name__", set_name, METH_VARARGS, NULL}, {0}},
    .tp_getset = dict_getsets,
    .tp_traverse = function_traverse,
    .tp_dealloc = function_dealloc,
};
