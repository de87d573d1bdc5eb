/* Clearing garbage that CPython has found and finalized, but has handed to us whole (garbage.c).
 *
 * Frees and their callbacks have run since it was found, and other threads could see it, so some
 * of it may be in use again. It is therefore judged once more, as the collector does after
 * finalizers: an object is in use if it has a reference that the others do not explain, or if such
 * an object leads to it. Any doubt counts as use, and leaves the object to the next collection.
 *
 * No other thread may run during the verdict. gc.get_referents() sees to that before it calls a
 * tp_traverse, so the verdict is the tp_traverse of an object that is made for the purpose. The
 * garbage is untracked in the same step, so that gc.get_objects() cannot hand it out afterwards. */
#include "support.h"

typedef struct {
    Py_ssize_t unexplained;
    PyObject *last_frame;
    bool in_use, was_tracked;
} verdict;

typedef struct {
    PyObject_HEAD
    PyObject **objects;
    size_t count;
    verdict *verdicts;
    size_t *slots, mask; /* a hash table of indexes, plus one */
    size_t *stack, stacked;
    PyObject *frame; /* the object being read, if each of its referents is to count only once */
    bool decided;
} Judge;

static PyObject *get_referents;

static size_t *slot_of(Judge *judge, PyObject *object)
{
    for (size_t i = pobj_hash_address(object);; i++) {
        size_t *slot = &judge->slots[i & judge->mask];
        if (!*slot || judge->objects[*slot - 1] == object)
            return slot;
    }
}

static int explain(PyObject *object, void *arg)
{
    Judge *judge = arg;
    size_t index = *slot_of(judge, object);
    verdict *found = index ? &judge->verdicts[index - 1] : NULL;
    if (found && !(judge->frame && found->last_frame == judge->frame)) {
        found->unexplained--;
        found->last_frame = judge->frame;
    }
    return 0;
}

static int mark_in_use(PyObject *object, void *arg)
{
    Judge *judge = arg;
    size_t index = *slot_of(judge, object);
    if (index && !judge->verdicts[index - 1].in_use) {
        judge->verdicts[index - 1].in_use = true;
        judge->stack[judge->stacked++] = index - 1;
    }
    return 0;
}

/* The collector has cleared every weakref to garbage, so this one is newer. */
static bool has_weakrefs(PyObject *object)
{
    Py_ssize_t offset = Py_TYPE(object)->tp_weaklistoffset;
    return offset && *(PyObject **)((char *)object + offset);
}

/* From 3.14, a frame may report a second reference to an object that owns no count. */
static bool may_report_twice(PyObject *object)
{
    return PY_VERSION_HEX >= 0x030E0000 &&
           (PyGen_Check(object) || PyCoro_CheckExact(object) || PyAsyncGen_CheckExact(object));
}

static int decide(PyObject *self, visitproc Py_UNUSED(visit), void *Py_UNUSED(arg))
{
    Judge *judge = (Judge *)self;
    if (judge->decided || !judge->count)
        return 0;
    for (size_t i = 0; i < judge->count; i++) {
        PyObject *object = judge->objects[i];
        judge->verdicts[i].unexplained += Py_REFCNT(object) - 1; /* less the list's */
        judge->frame = may_report_twice(object) ? object : NULL;
        if (PyObject_IS_GC(object))
            Py_TYPE(object)->tp_traverse(object, explain, judge);
    }
    for (size_t i = 0; i < judge->count; i++) {
        PyObject *object = judge->objects[i];
        if (judge->verdicts[i].unexplained || !PyObject_IS_GC(object) || has_weakrefs(object) ||
            Py_TYPE(object)->tp_del)
            mark_in_use(object, judge);
    }
    while (judge->stacked) {
        PyObject *object = judge->objects[judge->stack[--judge->stacked]];
        if (PyObject_IS_GC(object))
            Py_TYPE(object)->tp_traverse(object, mark_in_use, judge);
    }
    for (size_t i = 0; i < judge->count; i++) {
        verdict *each = &judge->verdicts[i];
        if (!each->in_use && (each->was_tracked = PyObject_GC_IsTracked(judge->objects[i])))
            PyObject_GC_UnTrack(judge->objects[i]);
    }
    judge->decided = true;
    return 0;
}

static PyTypeObject Judge_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Judge",
    .tp_basicsize = sizeof(Judge),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = decide,
};

/* A malloc'd array of verdicts, or NULL. */
static verdict *judge_all(PyObject **objects, size_t count)
{
    Judge *judge = (Judge *)PyType_GenericAlloc(&Judge_Type, 0);
    if (!judge)
        return NULL;
    PyObject_GC_UnTrack(judge);
    for (judge->mask = 1; judge->mask < 2 * count;)
        judge->mask = 2 * judge->mask + 1;
    judge->objects = objects;
    judge->slots = pobj_alloc_zeroed(judge->mask + 1, sizeof *judge->slots);
    judge->stack = pobj_alloc_zeroed(count + 1, sizeof *judge->stack);
    verdict *verdicts = judge->verdicts = pobj_alloc_zeroed(count + 1, sizeof *verdicts);
    bool ok = judge->slots && judge->stack && verdicts;
    for (size_t i = 0; ok && i < count; i++) {
        size_t *slot = slot_of(judge, objects[i]);
        ok = !*slot; /* twice, if someone else has added to gc.garbage */
        *slot = i + 1;
    }
    judge->count = ok ? count : 0;
    Py_XDECREF(PyObject_CallOneArg(get_referents, (PyObject *)judge));
    judge->count = 0; /* an audit hook may have kept it */
    if (!judge->decided) {
        free(verdicts);
        verdicts = NULL;
    }
    free(judge->slots);
    free(judge->stack);
    Py_DECREF(judge);
    return verdicts;
}

void clear_garbage(PyObject *objects)
{
    size_t count = (size_t)PyList_GET_SIZE(objects);
    PyObject **items = PySequence_Fast_ITEMS(objects);
    POBJ_PAUSE("garbage: about to judge");
    verdict *verdicts = judge_all(items, count);
    PyErr_Clear();
    for (size_t i = 0; verdicts && i < count; i++) {
        PyObject *object = items[i];
        if (verdicts[i].was_tracked && !PyObject_GC_IsTracked(object))
            PyObject_GC_Track(object);
        if (!verdicts[i].in_use && Py_TYPE(object)->tp_clear) {
            Py_TYPE(object)->tp_clear(object);
            if (PyErr_Occurred())
                PyErr_FormatUnraisable("Exception ignored while clearing a %T", object);
        }
        items[i] = Py_NewRef(Py_None);
        Py_DECREF(object);
    }
    free(verdicts);
    Py_DECREF(objects);
}

int clearing_setup(void)
{
    get_referents = import_attribute("gc", "get_referents");
    return get_referents ? PyType_Ready(&Judge_Type) : -1;
}
