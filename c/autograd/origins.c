/* An origin is where a gradient goes: one output of a node, or a leaf. Python sees it as a pair.
 *
 * What lies at an origin never changes once a tensor refers to it. A pair from Python may name a
 * layer that another thread is still committing, so it is checked under the lock. */
#include "graph.h"

PyObject *origin_to_python(origin from)
{
    return from.target ? Py_BuildValue("NI", pobj_wrap(from.target), from.index) : Py_None;
}

int origin_from_python(PyObject *value, origin *from)
{
    *from = (origin){0};
    if (value == Py_None)
        return 0;
    PyObject *wrapper;
    if (PyTuple_Check(value) && PyArg_ParseTuple(value, "OI", &wrapper, &from->index) &&
        ((from->target = pobj_borrow_if(wrapper, node_type)) ||
         (from->target = pobj_borrow_if(wrapper, tensor_type)))) {
        pobj_object *target = from->target;
        pobj_object_lock(target); /* a layer gets its outputs under it */
        bool exists = as_node(target) ? from->index < as_node(target)->output_count
                                      : !from->index && geometry_at(*from);
        pobj_object_unlock(target);
        if (exists)
            return 0;
    }
    PyErr_SetString(PyExc_TypeError, "expected a leaf or a node, and the index of an output");
    return -1;
}

const pobj_geometry *geometry_at(origin from)
{
    if (pobj_type_of(from.target) == node_type)
        return output_geometry((graph_node *)from.target, from.index);
    return geometry_of((graph_tensor *)from.target);
}

PyObject *tensor_with_origin(graph_storage *storage, const pobj_geometry *geometry, origin from)
{
    pobj_retain((pobj_object *)storage);
    graph_tensor *tensor = new_tensor(storage, geometry);
    if (tensor) {
        pobj_retain(from.target);
        put_origin(tensor, from);
    }
    return finish_tensor(tensor);
}
