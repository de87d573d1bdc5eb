/* What a declared call does with what C gives back.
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
            if ((self->kept && keep_in_result(self, as_handle(values[i])) < 0) ||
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
            /* It may be all that is left of a consumed handle. */
            bool inherits =
                self->kept && !declared->makes_handle && values[i] && values[i] != Py_None;
            if ((inherits && keep_in_result(self, as_handle(values[i])) < 0) ||
                require_open_owner(self, values[i], &outcomes[i]) < 0)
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
        if (!declared->let_go || let_go_of_replaced(self, values) == 0)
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
