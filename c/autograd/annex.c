/* Autograd's state in the runtime's storages and tensors.
 *
 * The runtime leaves an annex behind each struct, and calls these hooks for a tensor's, on any
 * thread. A tensor that C code made before this module was imported has all zeros there: it is a
 * stopped leaf that is older than any moment, which is true. */
#include "tensors.h"

_Static_assert(sizeof(graph_storage) == sizeof(pobj_storage) + POBJ_STORAGE_ANNEX, "it fills it");
_Static_assert(sizeof(graph_tensor) == sizeof(pobj_tensor) + POBJ_TENSOR_ANNEX, "it fills it");

const pobj_type *storage_type, *tensor_type;

/* For a tensor that the runtime makes. history.c does the same for its own. */
static void init_tensor(pobj_tensor *base)
{
    graph_tensor *tensor = (graph_tensor *)base;
    graph_storage *storage = (graph_storage *)pobj_edge_target(base->storage);
    tensor->made = moment_now();
    tensor->rewrites = storage ? atomic_load(&storage->rewrites) : 0;
}

static void visit_tensor(pobj_tensor *base, pobj_visitor visitor, void *arg)
{
    visitor(&((graph_tensor *)base)->grad, "grad", -1, arg);
    visitor(&((graph_tensor *)base)->grad_fn, "grad_fn", -1, arg);
}

static void dispose_tensor(pobj_tensor *base)
{
    graph_tensor *tensor = (graph_tensor *)base;
    pobj_geometry *geometry = geometry_of(tensor);
    if (geometry)
        Py_XDECREF(layout_of(geometry)); /* a tensor with one is hosted */
    if (tensor->own_geometry)
        free(geometry);
}

int annex_setup(const pobj_unstable_table *runtime)
{
    static const pobj_annex hooks = {init_tensor, visit_tensor, dispose_tensor};
    storage_type = pobj_type_find("pyobjpreserve.Storage");
    tensor_type = pobj_type_find("pyobjpreserve.Tensor");
    if (runtime->claim_annex(&hooks))
        return 0;
    PyErr_SetString(PyExc_ImportError, "another copy of pyobjpreserve.tensor is already imported");
    return -1;
}
