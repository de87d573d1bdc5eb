/* A module that calls each function of version 3 of the C API. */
#include <Python.h>
#include <pyobjpreserve.h>

typedef struct {
    pobj_object head;
    pobj_field first;
    PyObject *kept;
} Pair;

static const pobj_type *pair_type;

static void destroy_pair(pobj_object *self)
{
    if (((Pair *)self)->kept && !PyThreadState_GetUnchecked())
        abort();
    Py_XDECREF(((Pair *)self)->kept);
}

static pobj_object *allocate_pair(PyObject *first, PyObject *kept)
{
    pobj_pace();
    pobj_object *owned = pobj_unwrap(first);
    Pair *pair = owned ? (Pair *)pobj_allocate(pair_type, 0) : NULL;
    if (!pair)
        return NULL;
    pair->first = pobj_edge_adopt(owned);
    pair->kept = Py_NewRef(kept);
    pobj_mark_hosted(&pair->head);
    return &pair->head;
}

static PyObject *make_pair(PyObject *Py_UNUSED(module), PyObject *first)
{
    pobj_object *pair = allocate_pair(first, Py_None);
    return pair ? pobj_wrap_new(pair) : NULL;
}

static PyObject *drop_detached(PyObject *Py_UNUSED(module), PyObject *value)
{
    pobj_object *pair = allocate_pair(value, value);
    if (!pair)
        return NULL;
    pobj_publish(pair);
    Py_BEGIN_ALLOW_THREADS
    pobj_release(pair);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *is_pair(PyObject *Py_UNUSED(module), PyObject *value)
{
    return PyBool_FromLong(pobj_borrow_if(value, pair_type) != NULL);
}

static PyObject *extent(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long size, step;
    int64_t low, high;
    if (!PyArg_ParseTuple(args, "LL", &size, &step))
        return NULL;
    if (!pobj_extent(4, 1, &(int64_t){size}, &(int64_t){step}, &low, &high))
        Py_RETURN_NONE;
    return Py_BuildValue("LL", (long long)low, (long long)high);
}

/* Whether a new object is unique: at first, once its count has no owner, and once it is kept. */
static PyObject *uniqueness(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *value = PyByteArray_FromStringAndSize("", 0);
    if (!value)
        return NULL;
    int at_first = pobj_is_unique(value);
    pobj_free_promptly(value);
    int unowned = pobj_is_unique(value);
    pobj_keep_forever(value);
    int kept = pobj_is_unique(value);
    Py_DECREF(value);
    return Py_BuildValue("iii", at_first, unowned, kept);
}

static PyObject *fork_number(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromUnsignedLong(pobj_fork_number());
}

static Py_ssize_t length(PyObject *Py_UNUSED(self)) { return 2; }

static PyTypeObject PairBase_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "version3_module.PairBase",
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_as_sequence = &(PySequenceMethods){.sq_length = length},
};

static int exec_module(PyObject *module)
{
    const pobj_slot slots[] = {POBJ_EDGE(Pair, first, 0), POBJ_DESTROY(destroy_pair),
                               POBJ_SLOTS_END};
    if (pobj_import() < 0)
        return -1;
    pair_type = pobj_type_define("version3_module.Pair", sizeof(Pair), slots, NULL);
    PairBase_Type.tp_base = pobj_wrapper_base();
    return PyModule_AddType(module, &PairBase_Type);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "version3_module",
    .m_methods = (PyMethodDef[]){{"make_pair", make_pair, METH_O, NULL},
                                 {"drop_detached", drop_detached, METH_O, NULL},
                                 {"is_pair", is_pair, METH_O, NULL},
                                 {"extent", extent, METH_VARARGS, NULL},
                                 {"uniqueness", uniqueness, METH_NOARGS, NULL},
                                 {"fork_number", fork_number, METH_NOARGS, NULL},
                                 {0}},
    .m_slots =
        (PyModuleDef_Slot[]){{Py_mod_exec, exec_module}, {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}},
};

PyMODINIT_FUNC PyInit_version3_module(void) { return PyModuleDef_Init(&definition); }
