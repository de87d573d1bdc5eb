/* What pyobjpreserve.debug needs to see: every object, each one's edges, and where it was made.
 *
 * Other threads go on changing the heap. So the objects are seized first, and each one's edges are
 * copied under its lock: a row is true of one moment, but the rows are not of the same one. */
#include "runtime.h"

typedef struct {
    pobj_field field;
    const char *label;
    int64_t index;
} edge;

typedef struct {
    edge *edges; /* NULL to count them */
    size_t count;
    bool hold;
} edge_list;

static void note_edge(pobj_field *field, const char *label, int64_t index, void *arg)
{
    edge_list *list = arg;
    if (!pobj_target(*field))
        return;
    if (list->edges)
        list->edges[list->count] =
            (edge){list->hold ? pobj_edge_copy(*field) : *field, label, index};
    list->count++;
}

/* [(label or None, index or key, is weak, target)]; a target is its wrapper or else its address. */
static PyObject *list_edges(pobj_object *object, bool wrap)
{
    edge_list list = {.hold = wrap};
    pobj_lock_take(&object->lock);
    pobj_visit(object, note_edge, &list);
    list.edges = pobj_alloc((list.count + 1) * sizeof(edge));
    list.count = 0;
    if (list.edges)
        pobj_visit(object, note_edge, &list);
    pobj_lock_drop(&object->lock);

    PyObject *result = list.edges ? PyList_New(0) : PyErr_NoMemory();
    for (size_t i = 0; i < list.count; i++) {
        edge found = list.edges[i];
        if (!result) {
            if (wrap)
                pobj_edge_drop(found.field);
            continue;
        }
        PyObject *row = Py_BuildValue(
            "zLON",
            found.label == pobj_keyed_label ? NULL
            : found.label                   ? found.label
                                            : "",
            (long long)found.index, pobj_is_weak(found.field) ? Py_True : Py_False,
            wrap ? wrap_edge(found.field) : PyLong_FromVoidPtr(pobj_target(found.field)));
        if (!row || PyList_Append(result, row) < 0)
            Py_CLEAR(result);
        Py_XDECREF(row);
    }
    free(list.edges);
    return result;
}

static PyObject *edges(PyObject *Py_UNUSED(module), PyObject *value)
{
    pobj_object *object = native_checked(value, "edges()");
    return object ? list_edges(object, true) : NULL;
}

/* No wrapper leaves here, only its id and class: another thread's collection may be clearing it. */
static PyObject *describe(pobj_object *object, bool with_edges)
{
    uint64_t word = mirror_free_word(object);
    PyObject *wrapper = word & POBJ_WRAPPED ? atomic_load(&object->wrapper) : NULL;
    PyObject *cls = wrapper ? (PyObject *)Py_TYPE(wrapper) : atomic_load(&object->type->host_class);
    PyObject *held = Py_NewRef(cls ? cls : Py_None);
    return Py_BuildValue("NsNNOIIN", PyLong_FromVoidPtr(object), object->type->name, held,
                         PyLong_FromVoidPtr(wrapper),
                         (object->type->options & POBJ_UNCOUNTED) ? Py_False : Py_True,
                         POBJ_STRONG(word) - 1, atomic_load(&object->site),
                         with_edges ? list_edges(object, false) : PyList_New(0));
}

static POBJ_THREAD_LOCAL uint32_t first_site; /* of the scan under way */

static bool seize_recent(pobj_object *object)
{
    return atomic_load(&object->site) >= first_site && seize(object);
}

static PyObject *census(PyObject *Py_UNUSED(module), PyObject *args)
{
    int with_edges;
    unsigned int since = 0;
    if (!PyArg_ParseTuple(args, "p|I", &with_edges, &since))
        return NULL;
    pobj_object **objects;
    size_t count;
    first_site = since;
    int status = seize_all(seize_recent, &objects, &count);
    POBJ_PAUSE("census: seized");
    PyObject *result = status == POBJ_OK ? PyList_New(0) : PyErr_NoMemory();
    for (size_t i = 0; result && i < count; i++) {
        PyObject *row = describe(objects[i], with_edges);
        if (!row || PyList_Append(result, row) < 0)
            Py_CLEAR(result);
        Py_XDECREF(row);
    }
    for (size_t i = 0; i < count; i++)
        pobj_release(objects[i]);
    free(objects);
    return result;
}

PyMethodDef census_functions[] = {
    {"edges", edges, METH_O, NULL},
    {"census", census, METH_VARARGS, NULL},
    {0},
};
