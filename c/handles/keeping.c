/* What a library goes on using after a declared call: who keeps it, and under which lock.
 *
 * It goes into the store (_handles/_kept.py) of the keeper's nearest handle with a free, since the
 * memory of any other outlives its handle. That happens before C is called, so no failure can leave
 * C with something that is not kept. If the keeper is a result, a store of the call's own stands in
 * until then.
 *
 * Calls that take no lock race on a store, which has a lock of its own. */
#include "declared.h"

PyObject *call_with_arguments(PyObject *function, PyObject *first, const call *self)
{
    PyObject *all[MOST_ARGUMENTS + 2] = {NULL, first};
    memcpy(all + 2, self->arguments, (size_t)self->argument_count * sizeof *all);
    return PyObject_Vectorcall(function, all + 1,
                               (size_t)(self->argument_count + 1) | PY_VECTORCALL_ARGUMENTS_OFFSET,
                               NULL);
}

/* Gives the handle this store, unless it has one. A new reference to the one that it has. */
static PyObject *offer_store(handle *holder, PyObject *store)
{
    if (!pobj_note_edge(&holder->head, native_of(store)))
        return PyErr_NoMemory();
    pobj_link(&holder->head);
    pobj_field_compare_exchange(&holder->head, &holder->kept, NULL, native_of(store));
    return read_field(&holder->head, &holder->kept);
}

/* A new reference to the store that keeps for a handle. */
static PyObject *store_for(handle *keeper)
{
    handle *holder = nearest_with_free(keeper);
    PyObject *store = read_field(&holder->head, &holder->kept);
    if (store == Py_None) {
        Py_SETREF(store, PyObject_CallNoArgs(helpers.new_kept));
        if (store)
            Py_SETREF(store, offer_store(holder, store));
    }
    return store;
}

/* What tells a keeper from the others that use the same store: None for the store's own handle. */
static PyObject *place_of(handle *keeper)
{
    if (!keeper || nearest_with_free(keeper) == keeper)
        Py_RETURN_NONE;
    return Py_BuildValue("OK", kind_item(keeper->kind, KIND_FAMILY),
                         (unsigned long long)keeper->address);
}

static int absorb(PyObject *store, handle *keeper, PyObject *other)
{
    PyObject *result = PyObject_CallMethod(store, "absorb", "ON", other, place_of(keeper));
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *run_hook(PyObject *hook, const call *self, PyObject *store, handle *keeper)
{
    PyObject *first =
        Py_BuildValue("ONO", store, place_of(keeper), self->ticket ? self->ticket : Py_None);
    PyObject *result = first ? call_with_arguments(hook, first, self) : NULL;
    Py_XDECREF(first);
    return result;
}

/* The call may have either lock already, both or neither. A root that is joined to another during
 * a wait may change the order of the two, so then it begins again. */
static int join_trees(const call *self, handle *one, handle *other)
{
    int status = 0;
    while (status == 0 && (one = tree_root(one)) != (other = tree_root(other))) {
        handle *first = (uintptr_t)one < (uintptr_t)other ? one : other;
        handle *second = first == one ? other : one;
        if ((status = tree_lock(first, self->me, self->declared->caller)) < 1)
            continue;
        if ((status = tree_lock(second, self->me, self->declared->caller)) == 1) {
            tree_join(first, second);
            unlock_tree(second, self->me, NULL);
        }
        unlock_tree(first, self->me, NULL);
    }
    return status < 0 ? -1 : 0;
}

/* A call on the keeper can reach what it keeps, so the two must have one lock. */
static int share_lock(const call *self, handle *keeper)
{
    for (size_t i = 0; keeper && keeper->tree && i < self->use_count; i++)
        if ((self->kept_handles >> i & 1) && self->used[i]->tree &&
            join_trees(self, keeper->tree, self->used[i]->tree) < 0)
            return -1;
    return 0;
}

/* The argument that is to keep, or NULL if only a result can. */
static handle *given_keeper(const call *self)
{
    uint32_t others = self->consumed | self->kept_handles | self->released;
    for (size_t i = 0; !self->declared->makes_handle && i < self->use_count; i++)
        if (!(others >> i & 1))
            return self->used[i];
    return NULL;
}

static int open_store(call *self, handle *keeper)
{
    if (!self->kept)
        self->kept = keeper ? store_for(keeper) : PyObject_CallNoArgs(helpers.new_kept);
    return self->kept ? 0 : -1;
}

int keep_arguments(call *self)
{
    const Function *declared = self->declared;
    handle *keeper = given_keeper(self);
    if (!keeper && !declared->makes_handle) {
        PyErr_Format(PyExc_TypeError, "%s() was given no handle that could keep its arguments",
                     declared->caller);
        return -1;
    }
    return share_lock(self, keeper) == 0 && open_store(self, keeper) == 0 &&
                   (self->ticket = run_hook(declared->keep, self, self->kept, keeper))
               ? 0
               : -1;
}

int inherit_from_consumed(call *self)
{
    handle *keeper = given_keeper(self);
    int status = 0;
    if (!keeper && !self->declared->gives_handle)
        return 0;
    for (size_t i = 0; status == 0 && i < self->use_count; i++) {
        handle *each = self->used[i];
        PyObject *store = self->consumed >> i & 1 ? read_field(&each->head, &each->kept) : Py_None;
        if (store == Py_None)
            continue;
        self->kept_handles |= 1u << i;
        status = store && open_store(self, keeper) == 0 ? absorb(self->kept, keeper, store) : -1;
        Py_XDECREF(store);
    }
    return status < 0 ? -1 : share_lock(self, keeper);
}

int keep_in_result(call *self, handle *made)
{
    if (given_keeper(self))
        return 0;
    /* The call's store can become that of one handle, if the handle has none and keeps for itself.
     */
    bool is_offered = self->declared->output_count == 1 && nearest_with_free(made) == made;
    PyObject *store = is_offered ? offer_store(made, self->kept) : NULL;
    if (!is_offered || (store && store != self->kept)) {
        PyObject *pending = shelter_begin(self->me);
        shelter_from_signals();
        Py_XSETREF(store, store_for(made));
        if (store && absorb(store, made, self->kept) < 0)
            Py_CLEAR(store);
        shelter_end(self->me, pending ? pending : PyErr_GetRaisedException());
    }
    Py_XDECREF(store);
    return store ? share_lock(self, made) : -1;
}

static int let_go_for(const call *self, handle *keeper)
{
    PyObject *store = store_for(keeper);
    PyObject *result = store ? run_hook(self->declared->let_go, self, store, keeper) : NULL;
    Py_XDECREF(store);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

int let_go_of_replaced(const call *self, PyObject *const *outputs)
{
    const Function *declared = self->declared;
    if (!declared->makes_handle)
        return let_go_for(self, given_keeper(self));
    for (int i = 0; i < declared->output_count; i++)
        if (is_new(&declared->outputs[i]) && outputs[i] != Py_None &&
            let_go_for(self, as_handle(outputs[i])) < 0)
            return -1;
    return 0;
}
