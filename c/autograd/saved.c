/* Saving tensors in a layer's node, and turning a node's saved records back into tensors.
 *
 * Python may save or unsave on one thread while another restores or spends. So the records change
 * only under the node's lock, and since only one lock may be held at a time, a loop over them takes
 * it afresh for each and checks that the record is still there. */
#include "graph.h"

int check_version(graph_node *node, graph_storage *storage, uint32_t saved_version)
{
    if (atomic_load(&storage->base.version) == saved_version)
        return 0;
    PyObject *args =
        Py_BuildValue("NNI", pobj_wrap(&node->head), pobj_wrap(&storage->head), saved_version);
    if (args)
        raise_policy(POLICY_CHANGED, &PyTuple_GET_ITEM(args, 0), 3);
    Py_XDECREF(args);
    return -1;
}

PyObject *restore_saved(graph_node *node, const saved_tensor *record, bool refilling)
{
    graph_storage *storage = (graph_storage *)pobj_edge_target(record->storage);
    if (storage && check_version(node, storage, record->version) < 0)
        return NULL;
    pobj_object *object = pobj_edge_open(pobj_edge_copy(record->tensor));
    if (!object) { /* an output that nobody holds */
        origin from = {&node->head, (uint32_t)record->output};
        if (from.index >= node->output_count)
            return PyErr_Format(PyExc_ReferenceError, "the saved tensor has been collected");
        return tensor_with_origin(storage, geometry_at(from), from);
    }
    if (storage && refilling)
        refill((graph_tensor *)object, storage);
    PyObject *tensor = wrap_and_release(object);
    if (!tensor || (storage && refilling))
        return tensor;

    snapshot shot;
    if (take_snapshot(tensor, WITH_ORIGIN | EVEN_IF_STALE, &shot) < 0 ||
        (!storage && shot.storage && check_version(node, shot.storage, record->version) < 0))
        Py_CLEAR(tensor);
    else if (storage && shot.storage != storage)
        Py_SETREF(tensor, tensor_with_origin(storage, shot.geometry, shot.from));
    drop_snapshot(&shot);
    return tensor;
}

PyObject *node_save(PyObject *self, PyObject *values)
{
    graph_node *node = (graph_node *)layer_of(self, values);
    if (!node)
        return NULL;
    uint32_t size = (uint32_t)PyTuple_GET_SIZE(values), count = 0;
    for (uint32_t i = 0; i < size; i++)
        if (!as_tensor(PyTuple_GET_ITEM(values, i)))
            Py_RETURN_FALSE;
    saved_tensor *records = pobj_alloc((size + 1) * sizeof *records);
    if (!records)
        return PyErr_NoMemory();
    for (; count < size; count++) {
        snapshot shot;
        PyObject *value = PyTuple_GET_ITEM(values, count);
        if (report_read(value, READ_TRACEABLY) < 0 || take_snapshot(value, 0, &shot) < 0)
            break;
        records[count] = (saved_tensor){pobj_edge_new(&shot.tensor->head, POBJ_STRONG_EDGE),
                                        pobj_edge_adopt((pobj_object *)shot.storage), shot.version,
                                        NOT_AN_OUTPUT, 0};
    }
    bool complete = count == size;
    pobj_object_lock(&node->head);
    bool first = !node->saved;
    if (complete && node->state != NODE_SPENT) {
        saved_tensor *old = node->saved;
        count = node->saved_count;
        node->saved_count = 0;
        POBJ_FORK_ORDER();
        node->saved = records;
        POBJ_FORK_ORDER();
        node->saved_count = size;
        touch_saved(records = old, count);
    }
    pobj_object_unlock(&node->head);
    drop_saved(records, count);
    free(records);
    return complete ? PyBool_FromLong(first) : NULL;
}

void weaken_saved_outputs(graph_node *node)
{
    for (uint32_t i = 0;; i++) {
        pobj_object_lock(&node->head);
        bool more = i < node->saved_count;
        bool strong = more && node->saved[i].output == NOT_AN_OUTPUT;
        pobj_object *object =
            strong ? pobj_edge_target(pobj_edge_copy(node->saved[i].tensor)) : NULL;
        pobj_object_unlock(&node->head);
        if (!more)
            return;
        if (!object)
            continue;
        graph_tensor *tensor = (graph_tensor *)object;
        pobj_object_lock(object);
        bool is_output = pobj_edge_target(tensor->grad_fn) == &node->head;
        int32_t index = tensor->output_index;
        pobj_object_unlock(object);
        if (is_output) {
            pobj_field edge = pobj_edge_new(object, POBJ_WEAK_EDGE);
            pobj_object_lock(&node->head);
            if (i < node->saved_count && pobj_edge_target(node->saved[i].tensor) == object) {
                node->saved[i].output = index;
                edge = pobj_edge_swap(&node->saved[i].tensor, edge);
            }
            pobj_object_unlock(&node->head);
            pobj_edge_drop(edge);
        }
        pobj_release(object);
    }
}

PyObject *node_restore(PyObject *self, PyObject *refilling)
{
    saved_tensor local[8];
    uint32_t count;
    graph_node *node = node_of(self);
    saved_tensor *records = node ? copy_saved(node, local, 8, &count, NULL) : NULL;
    if (!records)
        return NULL;
    PyObject *result = PyTuple_New(count);
    for (uint32_t i = 0; result && i < count; i++) {
        PyObject *tensor = restore_saved(node, &records[i], refilling == Py_True);
        if (tensor)
            PyTuple_SET_ITEM(result, i, tensor);
        else
            Py_CLEAR(result);
    }
    drop_saved(records, count);
    if (records != local)
        free(records);
    return result;
}

PyObject *node_unsave(PyObject *self, PyObject *value)
{
    snapshot shot = {0};
    graph_node *node = node_of(self);
    if (!node || (value != Py_None && take_snapshot(value, WITH_ORIGIN | EVEN_IF_STALE, &shot) < 0))
        return NULL;
    for (uint32_t i = 0, more = true; more; i++) {
        saved_tensor old = {0};
        pobj_object_lock(&node->head);
        saved_tensor *record = (more = i < node->saved_count) ? &node->saved[i] : NULL;
        if (record &&
            (!shot.tensor || pobj_edge_target(record->tensor) == &shot.tensor->head ||
             (shot.from.target == &node->head && record->output == (int32_t)shot.from.index))) {
            old.storage = pobj_edge_swap(&record->storage, old.storage);
            if (!shot.tensor)
                old.tensor = pobj_edge_swap(&record->tensor, old.tensor);
        }
        pobj_object_unlock(&node->head);
        drop_saved(&old, 1);
    }
    drop_snapshot(&shot);
    Py_RETURN_NONE;
}

void renew_saved(graph_node *node, uint32_t output, graph_storage *storage)
{
    pobj_object_lock(&node->head);
    for (uint32_t i = 0; i < node->saved_count; i++)
        if (node->saved[i].output == (int32_t)output)
            node->saved[i].version = settled_version(storage);
    pobj_object_unlock(&node->head);
}

void replace_saved(graph_node *node, graph_tensor *old, graph_tensor *alias)
{
    for (uint32_t i = 0, more = true; more; i++) {
        pobj_field edge = pobj_edge_new(&alias->head, POBJ_STRONG_EDGE);
        pobj_object_lock(&node->head);
        while (i < node->saved_count && pobj_edge_target(node->saved[i].tensor) != &old->head)
            i++;
        if ((more = i < node->saved_count))
            edge = pobj_edge_swap(&node->saved[i].tensor, edge);
        pobj_object_unlock(&node->head);
        pobj_edge_drop(edge);
    }
}
