/* What a declared call does with what C gives back, and with what C keeps.
 *
 * A new pointer gets its handle before any Python code can run, and a failure from then on ends
 * that handle. So no exception or interrupt can leak it. All of this happens while the call has its
 * locks and uses, on the calling thread.
 *
 * A library may show a failure with a pointer that is not new at all, such as a static object. So
 * the check runs even if the pointer could not be given a handle, and its exception comes first. */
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

static int run_keeping_hook(PyObject *hook, call *self)
{
    PyObject *first = Py_BuildValue("OKO", self->kept, (unsigned long long)self->part_address,
                                    self->ticket ? self->ticket : Py_None);
    Py_XSETREF(self->ticket, first ? call_with_arguments(hook, first, self) : NULL);
    Py_XDECREF(first);
    return self->ticket ? 0 : -1;
}

/* The handle that is to keep, unless the call makes that. */
static handle *given_keeper(const call *self)
{
    return self->declared->makes_handle ? NULL : first_survivor(self);
}

int keep_arguments(call *self)
{
    const Function *declared = self->declared;
    handle *given = given_keeper(self);
    if (!given && !declared->makes_handle) {
        PyErr_Format(PyExc_TypeError, "%s() was given no handle that could keep its arguments",
                     declared->caller);
        return -1;
    }
    /* The memory of a part outlives its handle, for as long as the owner that frees it. */
    handle *keeper = given ? nearest_with_free(given) : NULL;
    self->part_address = keeper == given ? 0 : given->address;
    if (open_store(self, keeper) < 0 || run_keeping_hook(declared->keep, self) < 0)
        return -1;
    if (given) /* which has the keeper's lock, if that has one */
        join_trees(self, given);
    return 0;
}

int inherit_from_consumed(call *self)
{
    handle *given = given_keeper(self);
    if (!given && !self->declared->makes_handle)
        return 0;
    int status = 0;
    for (size_t i = 0; status == 0 && i < self->use_count; i++) {
        handle *each = self->used[i];
        PyObject *store = self->consumed >> i & 1 ? read_field(&each->head, &each->kept) : Py_None;
        if (store == Py_None)
            continue;
        self->kept_handles |= 1u << i;
        status = store && open_store(self, given ? nearest_with_free(given) : NULL) == 0
                     ? absorb(self->kept, store)
                     : -1;
        Py_XDECREF(store);
    }
    if (given)
        join_trees(self, given);
    return status;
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

/* The handle of an output, or None for NULL. A new one may be closed already. */
static PyObject *make_handle(const call *self, const output *rule, PyObject *value, taking *outcome)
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
        if (take_pointer(self->self, pointer, owning, how, outcome) == 0)
            made = Py_NewRef(self->self);
    } else if (pointer) {
        PyObject *cls = choose_class(self, rule, pointer);
        made = cls ? find_or_create((PyTypeObject *)cls, pointer, owning, how, outcome) : NULL;
        Py_XDECREF(cls);
    }
    Py_XDECREF(pointer);
    return made;
}

/* -1 with an exception if the owner has been closed during the call. */
static int require_open_owner(const call *self, PyObject *made, const taking *outcome)
{
    POBJ_PAUSE("result: has its handle");
    handle *owner =
        outcome->is_created && !is_open(as_handle(made)) ? owner_of(as_handle(made)) : NULL;
    if (!owner || is_open(owner))
        return 0;
    PyErr_Format(PyExc_ValueError, "%s(): the %s that was to own the result is closed",
                 self->declared->caller, Py_TYPE(wrapper_of(owner))->tp_name);
    return -1;
}

static PyObject *first_item(PyObject *cell)
{
    return PyObject_GetItem(cell, Py_GetConstantBorrowed(Py_CONSTANT_ZERO));
}

void note_failure(call *self)
{
    PyObject *error = PyErr_GetRaisedException();
    if (!fail_frame(&self->frame, error))
        Py_DECREF(error); /* what comes of a failed callback says less than that does */
}

/* Reads each output, and gives the new pointers their handles even if something else has failed. */
static void own_outputs(call *self, PyObject *returned, PyObject **values, taking *outcomes)
{
    for (int i = 0; i < self->declared->output_count; i++) {
        const output *rule = &self->declared->outputs[i];
        outcomes[i] = (taking){0};
        values[i] = rule->cell < 0 ? Py_NewRef(returned) : first_item(self->values[rule->cell]);
        if (values[i] && is_new(rule))
            Py_SETREF(values[i], make_handle(self, rule, values[i], &outcomes[i]));
        if (!values[i]) {
            note_failure(self);
        } else if (is_new(rule) && values[i] != Py_None) {
            /* A handle that is closed keeps too, since its free may be left for later. */
            if ((self->kept && keep_in(self, as_handle(values[i])) < 0) ||
                require_open_owner(self, values[i], &outcomes[i]) < 0)
                note_failure(self);
        }
    }
}

static void run_check(call *self, PyObject *returned)
{
    PyObject *earlier = self->frame.error;
    self->frame.error = NULL;
    PyObject *ignored = call_with_arguments(self->declared->check, returned, self);
    if (!ignored)
        note_failure(self);
    Py_XDECREF(ignored);
    if (earlier && !fail_frame(&self->frame, earlier))
        Py_DECREF(earlier);
}

static PyObject *convert_outputs(call *self, PyObject **values, taking *outcomes)
{
    const Function *declared = self->declared;
    for (int i = 0; i < declared->output_count; i++) {
        const output *rule = &declared->outputs[i];
        if (rule->kind == RESULT_CALL) {
            Py_SETREF(values[i], PyObject_CallOneArg(rule->target, values[i]));
        } else if (rule->kind == RESULT_PART || rule->kind == RESULT_RETAINED) {
            Py_SETREF(values[i], make_handle(self, rule, values[i], &outcomes[i]));
            if (require_open_owner(self, values[i], &outcomes[i]) < 0)
                return NULL;
        }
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

static void let_go_of_output(call *self, const output *rule, PyObject *value, taking *outcome)
{
    closing how = {0};
    /* Another call may have been given a counted handle meanwhile, so that is only dropped. */
    bool is_lost = self->frame.error && is_new(rule) && outcome->is_created &&
                   !(rule->kind == RESULT_NEW && is_counted(as_handle(value)->kind));
    if (is_lost)
        close_quietly(as_handle(value), &how);
    if (gets_a_use(self, rule) && value && value != Py_None)
        end_use(as_handle(value), is_lost ? &how : NULL);
    if (POBJ_UNLIKELY(outcome->loose)) {
        free_loose(outcome->kind, outcome->loose);
        Py_DECREF(outcome->kind);
        Py_DECREF(outcome->loose);
    }
    Py_XDECREF(how.errors); /* the call's own error says more */
    Py_XDECREF(value);
}

PyObject *make_result(call *self, PyObject *returned)
{
    const Function *declared = self->declared;
    PyObject *values[MOST_ARGUMENTS], *result = NULL;
    taking outcomes[MOST_ARGUMENTS];
    bool is_checked = declared->check && !self->frame.error;
    self->me->unlisted++;
    own_outputs(self, returned, values, outcomes);
    if (is_checked)
        run_check(self, returned);
    if (!self->frame.error) {
        if (!declared->let_go || run_keeping_hook(declared->let_go, self) == 0)
            result = convert_outputs(self, values, outcomes);
        if (!result)
            note_failure(self);
    }
    self->me->unlisted--;
    for (int i = 0; i < declared->output_count; i++)
        let_go_of_output(self, &declared->outputs[i], values[i], &outcomes[i]);
    Py_DECREF(returned);
    return result;
}
