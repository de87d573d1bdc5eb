/* What a declared call does with what C gives back, and with what C keeps.
 *
 * The check comes first, since a library may show a failure with a pointer that is not new at all,
 * such as a static object. Whatever the check does, each new pointer then gets its handle, and a
 * call that has failed closes that. So no exception or interrupt can leak it. All of this happens
 * while the call has its locks and uses, on the calling thread. */
#include "declared.h"

handle *find_above(const call *self, handle *start, PyTypeObject *cls)
{
    for (handle *each = start; each; each = owner_of(each))
        if (PyObject_TypeCheck(wrapper_of(each), cls))
            return each;
    PyErr_Format(PyExc_TypeError, "%s() needs a handle that a %s owns", self->declared->caller,
                 cls->tp_name);
    return NULL;
}

static PyObject *call_with_arguments(PyObject *function, PyObject *first, const call *self)
{
    PyObject *all[MOST_ARGUMENTS + 2] = {NULL, first};
    memcpy(all + 2, self->arguments, (size_t)self->argument_count * sizeof *all);
    return PyObject_Vectorcall(function, all + 1,
                               (size_t)(self->argument_count + 1) | PY_VECTORCALL_ARGUMENTS_OFFSET,
                               NULL);
}

static int run_hook(PyObject *function, PyObject *first, const call *self)
{
    PyObject *result = call_with_arguments(function, first, self);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* ---- Keeping ---- */

/* Gives the handle this store, unless it has one. A new reference to the one that it has. */
static PyObject *offer_store(handle *holder, PyObject *store)
{
    if (!pobj_note_edge(&holder->head, native_of(store)))
        return PyErr_NoMemory();
    pobj_link(&holder->head);
    pobj_field_compare_exchange(&holder->head, &holder->kept, NULL, native_of(store));
    return read_field(&holder->head, &holder->kept);
}

/* A call on the keeper can reach what it keeps, so the two must have one lock. */
static void join_trees(const call *self, handle *keeper)
{
    if (!self->declared->locks || !keeper->tree)
        return;
    for (size_t i = 0; i < self->use_count; i++)
        if ((self->kept_handles >> i & 1) && self->used[i]->tree)
            tree_join(keeper->tree, self->used[i]->tree);
}

/* The first handle argument that is not consumed. */
static handle *first_survivor(const call *self)
{
    for (size_t i = 0; i < self->use_count; i++)
        if (!(self->consumed >> i & 1))
            return self->used[i];
    return NULL;
}

static int absorb(PyObject *store, PyObject *other)
{
    PyObject *result = PyObject_CallMethod(store, "absorb", "O", other);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Sets self->kept to the keeper's store or, for a handle that is yet to be made, to a new one. */
static int open_store(call *self, handle *keeper)
{
    if (self->kept)
        return 0;
    self->kept = keeper ? read_field(&keeper->head, &keeper->kept) : Py_NewRef(Py_None);
    if (self->kept == Py_None) {
        Py_SETREF(self->kept, PyObject_CallNoArgs(helpers.new_kept));
        if (self->kept && keeper)
            Py_SETREF(self->kept, offer_store(keeper, self->kept));
    }
    return self->kept ? 0 : -1;
}

/* C may take a consumed pointer over, and with it all that it uses. */
static int inherit_from_consumed(call *self, handle *keeper)
{
    int status = 0;
    for (size_t i = 0; status == 0 && i < self->use_count; i++) {
        handle *each = self->used[i];
        PyObject *store = self->consumed >> i & 1 ? read_field(&each->head, &each->kept) : Py_None;
        if (store == Py_None)
            continue;
        self->kept_handles |= 1u << i;
        status = store && open_store(self, keeper) == 0 ? absorb(self->kept, store) : -1;
        Py_XDECREF(store);
    }
    return status;
}

static int run_keeping_hook(PyObject *hook, const call *self)
{
    PyObject *first = Py_BuildValue("OK", self->kept, (unsigned long long)self->part_address);
    int status = first ? run_hook(hook, first, self) : -1;
    Py_XDECREF(first);
    return status;
}

int keep_arguments(call *self)
{
    const Function *declared = self->declared;
    handle *given = declared->makes_handle ? NULL : first_survivor(self), *keeper = given;
    if (!keeper && !declared->makes_handle) {
        if (declared->keep)
            PyErr_Format(PyExc_TypeError, "%s() was given no handle that could keep its arguments",
                         declared->caller);
        return declared->keep ? -1 : 0;
    }
    /* The memory of a part outlives its handle, for as long as the owner that frees it. */
    while (keeper && !has_free(keeper) && keeper->top != keeper)
        keeper = owner_of(keeper);
    self->part_address = keeper == given ? 0 : given->address;
    if (inherit_from_consumed(self, keeper) < 0 ||
        (declared->keep &&
         (open_store(self, keeper) < 0 || run_keeping_hook(declared->keep, self) < 0)))
        return -1;
    if (given) /* which has the keeper's lock, if that has one */
        join_trees(self, given);
    return 0;
}

static int keep_in(call *self, handle *made)
{
    PyObject *store = offer_store(made, self->kept);
    if (store && store != self->kept) { /* a library with its own counts gave one that it had */
        PyObject *pending = shelter_begin(self->me);
        shelter_from_signals();
        if (absorb(store, self->kept) < 0)
            Py_CLEAR(store);
        shelter_end(self->me, pending ? pending : PyErr_GetRaisedException());
    }
    if (!store)
        return -1;
    Py_SETREF(self->kept, store);
    if (!self->kept_handles || !made->tree || !self->declared->locks)
        return 0;
    if (tree_lock_root_of(made->tree, self->me, self->declared->caller) < 0)
        return -1;
    join_trees(self, made);
    unlock_tree(made->tree, self->me, NULL);
    return 0;
}

/* ---- Outputs ---- */

static bool is_consumed(const call *self, handle *each)
{
    for (size_t i = 0; i < self->use_count; i++)
        if (self->used[i] == each && (self->consumed >> i & 1))
            return true;
    return false;
}

/* A handle that the call has consumed gives way to its own owner. */
int choose_owner(const call *self, const output *rule, handle **owner)
{
    *owner = rule->owner ? self->first : NULL;
    if (rule->owner && PyLong_Check(rule->owner)) {
        long index = PyLong_AsLong(rule->owner);
        PyObject *value =
            index >= 0 && index < self->argument_count ? self->arguments[index] : NULL;
        if (!value || (value != Py_None && !is_handle(value))) {
            PyErr_Format(PyExc_TypeError, "%s() argument %ld must be a Handle, to own the result",
                         self->declared->caller, index + 1);
            return -1;
        }
        *owner = value == Py_None ? NULL : as_handle(value);
    } else if (rule->owner && PyType_Check(rule->owner) &&
               !(*owner = find_above(self, self->first, (PyTypeObject *)rule->owner))) {
        return -1;
    }
    while (*owner && self->consumed && is_consumed(self, *owner))
        *owner = owner_of(*owner);
    return 0;
}

/* A new reference to the class. No signal may come between a new pointer and its handle. */
static PyObject *choose_class(const call *self, const output *rule, PyObject *pointer)
{
    if (PyType_Check(rule->target))
        return Py_NewRef(rule->target);
    PyObject *pending = shelter_begin(self->me);
    if (rule->kind == RESULT_NEW)
        shelter_from_signals();
    PyObject *cls = PyObject_CallOneArg(rule->target, pointer);
    if (cls && !(PyType_Check(cls) && PyType_IsSubtype((PyTypeObject *)cls, &Wrapper_Type)))
        Py_SETREF(cls, PyErr_Format(PyExc_TypeError,
                                    "%s() needs a subclass of Handle for its result, not %R",
                                    self->declared->caller, cls));
    shelter_end(self->me, pending ? pending : PyErr_GetRaisedException());
    return cls;
}

static bool is_new(const output *rule)
{
    return rule->kind == RESULT_NEW || rule->kind == RESULT_SELF;
}

/* Another thread could find a new handle and close it. */
static bool gets_a_use(const call *self, const output *rule)
{
    return self->declared->reads_new && is_new(rule);
}

/* The handle of an output, or None for NULL. */
static PyObject *make_handle(const call *self, const output *rule, PyObject *value, bool *created)
{
    static const int options[] = {
        [RESULT_NEW] = TAKE_NEW, [RESULT_PART] = TAKE_PART, [RESULT_SELF] = TAKE_NEW};
    uintptr_t address;
    handle *owner;
    if (read_pointer(value, &address) < 0 || choose_owner(self, rule, &owner) < 0)
        return NULL;
    if (!address)
        Py_RETURN_NONE;
    PyObject *pointer = rule->wrap ? PyObject_CallOneArg(rule->wrap, value) : Py_NewRef(value);
    PyObject *owning = owner ? wrapper_of(owner) : Py_None, *made = NULL;
    int how = options[rule->kind] | TAKE_DECLARED | (gets_a_use(self, rule) ? TAKE_A_USE : 0);
    if (pointer && rule->kind == RESULT_SELF) {
        *created = take_pointer(self->self, pointer, owning, how) == 0;
        made = *created ? Py_NewRef(self->self) : NULL;
    } else if (pointer) {
        PyObject *cls = choose_class(self, rule, pointer);
        made = cls ? find_or_create((PyTypeObject *)cls, pointer, owning, how, created) : NULL;
        Py_XDECREF(cls);
    }
    Py_XDECREF(pointer);
    if (made && *created && !is_open(as_handle(made))) {
        if (gets_a_use(self, rule))
            end_use(as_handle(made), NULL);
        Py_SETREF(made, PyErr_Format(PyExc_ValueError,
                                     "%s(): the %s that was to own the result is closed",
                                     self->declared->caller, Py_TYPE(owning)->tp_name));
    }
    return made;
}

static PyObject *first_item(PyObject *cell)
{
    return PyObject_GetItem(cell, Py_GetConstantBorrowed(Py_CONSTANT_ZERO));
}

void note_failure(call *self)
{
    PyObject *error = PyErr_GetRaisedException();
    if (!fail_frame(&self->frame, error))
        Py_DECREF(error); /* what comes of a failed callback or check says less than that does */
}

/* Reads each output, and gives the new pointers their handles even if something else has failed. */
static uint32_t own_outputs(call *self, PyObject *returned, PyObject **values)
{
    uint32_t created = 0;
    for (int i = 0; i < self->declared->output_count; i++) {
        const output *rule = &self->declared->outputs[i];
        values[i] = rule->cell < 0 ? Py_NewRef(returned) : first_item(self->values[rule->cell]);
        if (values[i] && is_new(rule)) {
            bool is_created = false;
            Py_SETREF(values[i], make_handle(self, rule, values[i], &is_created));
            created |= (uint32_t)(is_created && values[i]) << i;
            if (self->kept && values[i] && values[i] != Py_None &&
                keep_in(self, as_handle(values[i])) < 0)
                note_failure(self);
        }
        if (!values[i])
            note_failure(self);
    }
    return created;
}

static PyObject *convert_outputs(call *self, PyObject **values)
{
    const Function *declared = self->declared;
    for (int i = 0; i < declared->output_count; i++) {
        const output *rule = &declared->outputs[i];
        if (rule->kind == RESULT_CALL)
            Py_SETREF(values[i], PyObject_CallOneArg(rule->target, values[i]));
        else if (rule->kind == RESULT_PART || rule->kind == RESULT_RETAINED)
            Py_SETREF(values[i], make_handle(self, rule, values[i], &(bool){false}));
        if (!values[i])
            return NULL;
    }
    if (declared->constructs)
        return values[0] != Py_None
                   ? Py_NewRef(Py_None)
                   : PyErr_Format(PyExc_ValueError, "%s() got a NULL pointer from the library",
                                  declared->caller);
    if (declared->output_count == 1)
        return Py_NewRef(values[0]);
    PyObject *all = PyTuple_New(declared->output_count);
    for (int i = 0; all && i < declared->output_count; i++)
        PyTuple_SET_ITEM(all, i, Py_NewRef(values[i]));
    if (all && declared->combine)
        Py_SETREF(all, PyObject_CallOneArg(declared->combine, all));
    return all;
}

PyObject *make_result(call *self, PyObject *returned)
{
    const Function *declared = self->declared;
    PyObject *values[MOST_ARGUMENTS], *result = NULL;
    if (declared->check && !self->frame.error && run_hook(declared->check, returned, self) < 0)
        note_failure(self);
    self->me->unlisted++;
    uint32_t created = own_outputs(self, returned, values);
    if (!self->frame.error) {
        if (!declared->let_go || run_keeping_hook(declared->let_go, self) == 0)
            result = convert_outputs(self, values);
        if (!result)
            note_failure(self);
    }
    self->me->unlisted--;
    for (int i = 0; i < declared->output_count; i++) {
        closing how = {0};
        bool is_lost = self->frame.error && (created >> i & 1);
        if (is_lost)
            close_quietly(as_handle(values[i]), &how);
        if (gets_a_use(self, &declared->outputs[i]) && values[i] && values[i] != Py_None)
            end_use(as_handle(values[i]), is_lost ? &how : NULL);
        Py_XDECREF(how.errors); /* the call's own error says more */
        Py_XDECREF(values[i]);
    }
    Py_DECREF(returned);
    return result;
}
