/* One declared call (G14). It checks its arguments, takes the locks of their trees in the order of
 * their addresses, and only then begins a use of each handle. So a call that is still waiting holds
 * off no free, and one that has begun sees no pointer freed.
 *
 * Everything that a call has is in one struct on its thread's stack, and no Python code of ours
 * runs between taking and giving back. An interrupt therefore cannot leave anything held. */
#include "declared.h"

/* ---- The arguments ---- */

static POBJ_COLD int refuse_argument(const call *self, int position, handle *used)
{
    char role[200];
    PyOS_snprintf(role, sizeof role, "%.150s() argument %d: this", self->declared->caller,
                  position + 1);
    return (atomic_load(&used->state) & HANDLE_READY) && !is_on_its_thread(used, self->me)
               ? refuse_thread(used, role)
               : (refuse_use(used, role), -1);
}

static POBJ_COLD int refuse_class(const call *self, int position, const parameter *rule)
{
    PyErr_Format(PyExc_TypeError, "%s() argument %d must be %s%s, not %s", self->declared->caller,
                 position + 1, rule->cls->tp_name, rule->is_optional ? " or None" : "",
                 Py_TYPE(self->arguments[position])->tp_name);
    return -1;
}

static POBJ_COLD PyObject *refuse_count(const Function *declared, Py_ssize_t count)
{
    int expected = count < declared->fewest ? declared->fewest : declared->most;
    const char *bound = declared->fewest == declared->most ? ""
                        : count < declared->fewest         ? "at least "
                                                           : "at most ";
    return PyErr_Format(PyExc_TypeError, "%s() takes %s%d argument%s (%zd given)", declared->caller,
                        bound, expected, expected == 1 ? "" : "s", count);
}

/* Takes over the value, or fails for NULL. */
static int pass_owned(call *self, int index, PyObject *value)
{
    self->values[index] = value;
    self->owned_values |= (uint32_t)(value != NULL) << index;
    return value ? 0 : -1;
}

static int pass_pointer(call *self, int index, const parameter *rule, handle *used)
{
    if (rule->forms & used->form) {
        self->values[index] = used->pointer;
        return 0;
    }
    return pass_owned(self, index, PyObject_CallFunction(rule->make, "K", (uint64_t)used->address));
}

static int pass_argument(call *self, int index, const parameter *rule, int position)
{
    PyObject *value = self->arguments[position];
    if (rule->cls && !PyObject_TypeCheck(value, rule->cls) &&
        !(value == Py_None && rule->is_optional))
        return refuse_class(self, position, rule);
    if (!is_handle(value)) {
        self->values[index] = value == Py_None && rule->null ? rule->null : value;
        return 0;
    }
    handle *used = as_handle(value);
    if (!(atomic_load(&used->state) & HANDLE_READY))
        return refuse_argument(self, position, used);
    if (!self->first)
        self->first = used;
    /* As a class's `free`, it is given a closed handle by a caller that has the lock. */
    if (!self->declared->is_free || atomic_load(&used->freed_by) != self->me->id) {
        if (!is_on_its_thread(used, self->me))
            return refuse_argument(self, position, used);
        self->consumed |= (uint32_t)(rule->role == ROLE_CONSUMED) << self->use_count;
        self->kept_handles |= (uint32_t)(rule->role == ROLE_KEPT) << self->use_count;
        self->released |= (uint32_t)(rule->role == ROLE_RELEASED) << self->use_count;
        self->positions[self->use_count] = (uint8_t)position;
        self->used[self->use_count++] = used;
    }
    return pass_pointer(self, index, rule, used);
}

static int refuse_reentry(const call *self)
{
    for (const frame *outer = self->frame.outer; outer; outer = outer->outer)
        for (size_t i = 0; i < outer->used_count; i++)
            if (outer->used[i] == self->first)
                return PyErr_Format(PyExc_RuntimeError,
                                    "%s() cannot be called from inside another call on this %s",
                                    self->declared->caller,
                                    Py_TYPE(wrapper_of(self->first))->tp_name),
                       -1;
    return 0;
}

/* An owner needs no use or lock of its own: what it owns holds it off, and has the same lock. */
static POBJ_APART int pass_the_rest(call *self)
{
    const Function *declared = self->declared;
    handle *above;
    if (!declared->is_reentrant && refuse_reentry(self) < 0)
        return -1;
    for (int i = 0; i < declared->parameter_count; i++) {
        const parameter *rule = &declared->parameters[i];
        if (rule->role == ROLE_OUT && pass_owned(self, i, PyObject_CallNoArgs(rule->make)) < 0)
            return -1;
        if (rule->role == ROLE_ABOVE && (!(above = find_above(self, self->first, rule->cls)) ||
                                         pass_pointer(self, i, rule, above) < 0))
            return -1;
    }
    for (int i = 0; i < declared->output_count; i++)
        if (choose_owner(self, &declared->outputs[i], &above) < 0) /* while nothing can leak */
            return -1;
    return 0;
}

static int pass_arguments(call *self)
{
    const Function *declared = self->declared;
    int index = 0, last = declared->parameter_count;
    for (int position = 0; position < self->argument_count || index < last; index++) {
        const parameter *rule = &declared->parameters[index < last ? index : last];
        if (rule->role < ROLE_OUT && pass_argument(self, index, rule, position++) < 0)
            return -1;
    }
    self->value_count = index;
    return declared->needs_more ? pass_the_rest(self) : 0;
}

/* ---- Locks and uses ---- */

static void leave(call *self)
{
    /* All the uses end before any free runs, since that may wait for the others. */
    uint32_t idle = 0;
    while (self->frame.used_count) {
        size_t i = --self->frame.used_count;
        idle |= (uint32_t)give_up_use(self->used[i]) << i;
    }
    for (size_t i = self->use_count; POBJ_UNLIKELY(idle) && i--;)
        if (idle >> i & 1)
            settle(self->used[i], NULL);
    while (self->root_count)
        unlock_tree(self->roots[--self->root_count], self->me, NULL);
}

/* Returns how many different roots there are. */
static size_t sort_roots(call *self)
{
    size_t count = 0;
    for (size_t i = 0; i < self->use_count; i++) {
        if (!self->used[i]->tree)
            continue;
        handle *root = tree_root(self->used[i]->tree);
        size_t place = 0;
        while (place < count && (uintptr_t)self->roots[place] < (uintptr_t)root)
            place++;
        if (place < count && self->roots[place] == root)
            continue;
        for (size_t j = count++; j > place; j--)
            self->roots[j] = self->roots[j - 1];
        self->roots[place] = root;
    }
    return count;
}

/* 1 once it has them all. 0 if it must leave and try again, and -1 with an exception. */
static int take_locks_and_uses(call *self)
{
    for (size_t count = self->declared->locks ? sort_roots(self) : 0; self->root_count < count;
         self->root_count++) {
        int status = tree_lock(self->roots[self->root_count], self->me, self->declared->caller);
        if (status < 1)
            return status;
    }
    for (size_t i = 0; i < self->use_count; i++, self->frame.used_count++) {
        if (!begin_use(self->used[i]) &&
            !((self->released >> i & 1) && begin_late_use(self->used[i])))
            return refuse_argument(self, self->positions[i], self->used[i]);
        /* Relaxed: it is only ever shown to a person. */
        atomic_store_explicit(&self->used[i]->last_call, self->declared->name,
                              memory_order_relaxed);
    }
    return 1;
}

static void stop_consuming(call *self, size_t end, bool is_gone)
{
    for (size_t i = 0; i < end; i++)
        if (self->consumed >> i & 1)
            end_consuming(self->used[i], is_gone);
}

static POBJ_APART int start_consuming(call *self, retry *again)
{
    const Function *declared = self->declared;
    int status = 1;
    for (size_t i = 0; status == 1 && i < self->use_count; i++)
        if (self->consumed >> i & 1)
            status = prepare_to_consume(self->used[i], self->me, declared->locks, declared->caller,
                                        again);
    for (size_t i = 0; status == 1 && i < self->use_count; i++) {
        if ((self->consumed >> i & 1) && !begin_consuming(self->used[i], self->me)) {
            stop_consuming(self, i, false);
            status = 0;
        }
    }
    if (status == 1 && inherit_from_consumed(self) < 0) {
        stop_consuming(self, self->use_count, false);
        status = -1;
    }
    return status;
}

static int enter(call *self)
{
    for (retry again = {0};; again.found.thread = 0, again.found.ending = NULL) {
        int status = take_locks_and_uses(self);
        if (POBJ_UNLIKELY(self->declared->keep) && status == 1 && !self->kept &&
            keep_arguments(self) < 0)
            return -1;
        if (POBJ_UNLIKELY(self->consumed) && status == 1)
            status = start_consuming(self, &again);
        if (status)
            return status;
        leave(self);
        if (wait_for_thread(&again.found, self->me, self->declared->caller) < 0)
            return -1;
    }
}

/* ---- The call ---- */

static PyObject *call_library(call *self)
{
    const Function *declared = self->declared;
    PyObject *returned =
        PyObject_Vectorcall(declared->function, self->values,
                            (size_t)self->value_count | PY_VECTORCALL_ARGUMENTS_OFFSET, NULL);
    bool was_called = returned || !PyErr_ExceptionMatches(declared->not_called);
    /* C has taken them, so a result with one of their addresses needs a handle of its own. */
    for (size_t i = 0; POBJ_UNLIKELY(self->consumed) && returned && i < self->use_count; i++)
        if (self->consumed >> i & 1)
            table_remove(self->used[i]);
    PyObject *result = !returned || declared->is_plain ? returned : make_result(self, returned);
    /* Only now, since a consumed handle holds off its owner, which may be the result's too. */
    if (POBJ_UNLIKELY(self->consumed))
        stop_consuming(self, self->use_count, was_called);
    return result;
}

static POBJ_APART int check_self(const Function *declared, PyObject *self)
{
    if (!self || !is_handle(self) || !PyObject_TypeCheck(self, declared->constructs)) {
        PyErr_Format(PyExc_TypeError, "%s() must be called on a %s", declared->caller,
                     declared->constructs->tp_name);
        return -1;
    }
    PyObject *kind = kind_of(Py_TYPE(self));
    Py_XDECREF(kind);
    return !kind                                  ? -1
           : atomic_load(&as_handle(self)->state) ? refuse_second_pointer(as_handle(self))
                                                  : 0;
}

POBJ_HOT POBJ_APART PyObject *run_call(Function *declared, PyObject *blank, PyObject *const *args,
                                       Py_ssize_t count)
{
    call self; /* set member by member, since a memset of this size is slow on some processors */
    self.first = NULL;
    self.kept = self.ticket = NULL;
    self.use_count = self.root_count = 0;
    self.owned_values = self.consumed = self.kept_handles = self.released = 0;
    self.self = blank;
    if (count < declared->fewest || count > declared->most)
        return refuse_count(declared, count);
    thread *me = self.me = this_thread();
    self.declared = declared;
    self.arguments = args;
    self.argument_count = (int)count;
    creator_catch_up(me);

    self.frame = (frame){.outer = me->top, .used = self.used};
    me->top = &self.frame;
    PyObject *result = pass_arguments(&self) == 0 && enter(&self) > 0 ? call_library(&self) : NULL;
    me->top = self.frame.outer;
    leave(&self);
    for (int i = 0; i < MOST_ARGUMENTS && self.owned_values >> i; i++)
        if (self.owned_values >> i & 1)
            Py_DECREF(self.values[i]);
    Py_XDECREF(self.kept);
    Py_XDECREF(self.ticket);
    if (POBJ_UNLIKELY(self.frame.error)) {
        if (PyErr_Occurred())
            note_failure(&self);
        Py_CLEAR(result);
        PyErr_SetRaisedException(self.frame.error);
    }
    return result;
}

PyObject *call_declared(PyObject *function, PyObject *const *args, size_t flagged_count,
                        PyObject *names)
{
    Function *declared = (Function *)function;
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    if (names && PyTuple_GET_SIZE(names))
        return PyErr_Format(PyExc_TypeError, "%s() takes no keyword arguments", declared->caller);
    if (!declared->constructs)
        return run_call(declared, NULL, args, count);
    return check_self(declared, count ? *args : NULL) < 0
               ? NULL
               : run_call(declared, *args, args + 1, count - 1);
}
