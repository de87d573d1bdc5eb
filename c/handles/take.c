/* Giving a handle its pointer: a blank one in __init__, or a new one in of().
 *
 * A handle enters the table before it is ready, so of all the threads that race for one address one
 * wins and the others get its handle. It joins its owner while it has a use of that owner. */
#include "lifetime.h"

static PyObject *kind_attribute;
PyObject *watch_callback;
destructor dealloc_of_handles;

static void destroy_handle(pobj_object *object)
{
    handle *self = (handle *)object;
    POBJ_ASSERT(!(POBJ_PEEK(self->state) & HANDLE_READY) ||
                (POBJ_PEEK(self->state) & HANDLE_FREED));
    Py_XDECREF(self->pointer);
    Py_XDECREF(self->kind);
    Py_XDECREF(self->watch);
    creator_release(self->creator);
    pobj_forget_holders(&self->held);
    tree_leave(self);
}

static const pobj_slot handle_fields[] = {
    POBJ_EDGE(handle, owner, POBJ_OWNER_EDGE | POBJ_READONLY),
    POBJ_EDGE(handle, kept, POBJ_HIDDEN),
};

/* It is linked only once it has an edge, so that the others cost a collection nothing. */
pobj_type handle_type = {
    .name = "pyobjpreserve.Handle",
    .size = sizeof(handle),
    .options = POBJ_FINAL | POBJ_HANDLE,
    .flags = POBJ_HOSTED,
    .destroy = destroy_handle,
    .fields = handle_fields,
    .field_count = 2,
};

void prepare_class(PyTypeObject *cls)
{
    if (POBJ_UNLIKELY(cls->tp_dealloc != dealloc_of_handles) &&
        (cls->tp_flags & Py_TPFLAGS_HEAPTYPE))
        cls->tp_dealloc = dealloc_of_handles;
}

PyObject *kind_of(PyTypeObject *cls)
{
    PyObject *kind = _PyType_LookupRef(cls, kind_attribute);
    if (kind && PyTuple_Check(kind) && PyTuple_GET_SIZE(kind) == KIND_SIZE &&
        PyLong_CheckExact(kind_item(kind, KIND_THREADS)))
        return prepare_class(cls), kind;
    Py_XDECREF(kind);
    return PyErr_Format(PyExc_TypeError,
                        "%s stands for no kind of pointer: use a subclass of Handle, such as class "
                        "Document(Handle, free=lib.free_document)",
                        cls->tp_name);
}

int renew_watch(handle *self)
{
    PyObject *watch = PyWeakref_NewRef(wrapper_of(self), watch_callback);
    if (!watch)
        return -1;
    pobj_lock_take(&self->head.lock);
    PyObject *old = watch;
    if (!(atomic_load(&self->state) & HANDLE_FREED)) {
        old = self->watch;
        self->watch = watch;
    }
    pobj_lock_drop(&self->head.lock);
    Py_XDECREF(old);
    return 0;
}

/* ---- The steps ---- */

typedef struct {
    PyObject *kind, *pointer;
    uintptr_t address;
    int form, options;
    handle *owner; /* of which there is a use */
} request;

static int use_owner(request *wanted, PyObject *value)
{
    if (value == Py_None)
        return 0;
    if (!is_handle(value)) {
        PyErr_Format(PyExc_TypeError, "the owner must be a Handle or None, not %T", value);
        return -1;
    }
    if (wanted->options & TAKE_DECLARED)
        atomic_fetch_add(&as_handle(value)->state, HANDLE_USE);
    else if (!begin_use(as_handle(value)))
        return refuse_use(as_handle(value), "the owning"), -1;
    wanted->owner = as_handle(value);
    return 0;
}

/* No other thread reads it before the handle is ready. */
static bool give_watch(handle *self)
{
    return (self->watch = PyWeakref_NewRef(wrapper_of(self), watch_callback));
}

static void empty(handle *self)
{
    Py_CLEAR(self->kind);
    Py_CLEAR(self->pointer);
    Py_CLEAR(self->watch);
    creator_release(self->creator);
    self->creator = NULL;
}

/* A part can get one handle after another, so its lock must last as long as its memory. */
static handle *choose_tree(handle *self, handle *owner, int threads)
{
    if (owner && owner->tree)
        return owner->tree;
    if (threads == THREADS_SHARED)
        return NULL;
    return is_inside_owner(self) ? nearest_with_free(owner) : self;
}

static int fill(handle *self, const request *wanted)
{
    handle *owner = wanted->owner;
    int overflow,
        threads = (int)PyLong_AsLongAndOverflow(kind_item(wanted->kind, KIND_THREADS), &overflow);
    self->kind = Py_NewRef(wanted->kind);
    self->address = wanted->address;
    self->form = (uint8_t)wanted->form;
    self->is_part = wanted->options & TAKE_PART;
    self->is_found = wanted->options & TAKE_FOUND;
    self->epoch = atomic_load(&pobj_fork_epoch);
    self->top = owner ? owner->top : self;
    self->tree = choose_tree(self, owner, threads);
    if (self->tree && ((wanted->options & TAKE_DECLARED) || threads == THREADS_CREATOR ||
                       kind_item(self->kind, KIND_FREE_IS_DECLARED) == Py_True))
        tree_mark_used(self->tree, self->tree == self);
    if (owner && (self->creator = owner->creator))
        atomic_fetch_add(&self->creator->references, 1);
    else if (threads == THREADS_CREATOR && !(self->creator = creator_new_reference(this_thread())))
        return -1;
    return (self->pointer = private_copy(wanted->pointer, wanted->form)) ? 0 : -1;
}

/* The library has said that the pointer is new, so a part that has its address is out of date. */
static int enter(handle *self, const request *wanted, bool is_new, PyObject **rival)
{
    int status;
    while ((status = table_enter(self, is_new, rival)) == 0 && (wanted->options & TAKE_NEW) &&
           has_free(self) && !has_free(as_handle(*rival))) {
        close_quietly(as_handle(*rival), NULL);
        Py_CLEAR(*rival);
    }
    if (status > 0 && *rival && lock_of(self) == self)
        tree_join_at_birth(self, lock_of(as_handle(*rival)));
    return status;
}

static void open_handle(handle *self, const request *wanted)
{
    handle *owner = wanted->owner;
    uint64_t ready = HANDLE_READY + (wanted->options & TAKE_A_USE ? HANDLE_USE : 0);
    if (!owner) {
        /* Release: whoever sees it ready sees the rest. Until then no other thread changes it. */
        atomic_store_explicit(&self->state, HANDLE_CLAIMED + ready + HANDLE_USE,
                              memory_order_release);
        return;
    }
    pobj_link(&self->head);
    pobj_field_store(&self->head, &self->owner, &owner->head);
    atomic_fetch_add(&owner->owned_count, 1);
    POBJ_PAUSE("handle: about to join its owner");
    pobj_lock_take(&owner->head.lock);
    join_siblings(self, owner);
    /* A close of the owner marks it and then reads this list, so one of us sees the other. */
    bool too_late = !is_open(owner);
    atomic_fetch_add(&self->state, ready + (too_late ? HANDLE_CLOSED : HANDLE_USE));
    pobj_lock_drop(&owner->head.lock);
    if (too_late)
        settle(self, NULL);
}

/* A declared call frees it later, since its check may still read it. */
static void give_up_pointer(const request *wanted, taking *outcome)
{
    if (wanted->options & TAKE_DECLARED)
        *outcome = (taking){.loose = Py_NewRef(wanted->pointer), .kind = Py_NewRef(wanted->kind)};
    else
        free_loose(wanted->kind, wanted->pointer);
}

/* ---- __init__ ---- */

/* 0, or -1 with an exception. *is_taken says that another handle will free the pointer. */
static int take(handle *self, const request *wanted, bool *is_taken)
{
    uint64_t blank = 0;
    PyObject *rival = NULL;
    if (!atomic_compare_exchange_strong(&self->state, &blank, HANDLE_CLAIMED))
        return refuse_second_pointer(self);
    if (fill(self, wanted) == 0 && give_watch(self)) {
        if (enter(self, wanted, true, &rival) > 0) {
            open_handle(self, wanted);
            Py_XDECREF(rival);
            return 0;
        }
        *is_taken = rival || PyErr_ExceptionMatches(PyExc_ValueError);
    }
    empty(self);
    atomic_store(&self->state, 0);
    if (rival)
        PyErr_Format(PyExc_ValueError,
                     "a live %s has the pointer 0x%zx already: use find() or of()",
                     Py_TYPE(rival)->tp_name, (size_t)wanted->address);
    Py_XDECREF(rival);
    return -1;
}

int refuse_second_pointer(handle *self)
{
    PyErr_Format(PyExc_ValueError, "this %s has been given a pointer already",
                 Py_TYPE(wrapper_of(self))->tp_name);
    return -1;
}

int take_pointer(PyObject *wrapper, PyObject *pointer, PyObject *owner, int options,
                 taking *outcome)
{
    request wanted = {.kind = kind_of(Py_TYPE(wrapper)), .pointer = pointer, .options = options};
    if (!wanted.kind)
        return -1;
    int status = wanted.form = read_pointer(pointer, &wanted.address);
    bool is_taken = false;
    if (status >= 0 && !wanted.address) {
        PyErr_Format(PyExc_ValueError, "%s was given a NULL pointer", Py_TYPE(wrapper)->tp_name);
        status = -1;
    }
    if (status >= 0 && (status = use_owner(&wanted, owner)) == 0)
        status = take(as_handle(wrapper), &wanted, &is_taken);
    outcome->is_created = status == 0;
    if (status < 0 && (options & TAKE_NEW) && wanted.address &&
        (!is_taken || is_counted(wanted.kind)))
        give_up_pointer(&wanted, outcome);
    if (wanted.owner)
        end_use(wanted.owner, NULL);
    Py_DECREF(wanted.kind);
    return status;
}

/* ---- of() ---- */

/* The handle enters the table before it gets a wrapper, so the loser of a race never has one. */
static PyObject *create(PyTypeObject *cls, const request *wanted, bool *created)
{
    handle *self = (handle *)pobj_allocate(&handle_type, 0);
    if (!self)
        return PyErr_NoMemory();
    atomic_init(&self->state, HANDLE_CLAIMED);
    PyObject *rival = NULL, *wrapper = NULL;
    if (fill(self, wanted) == 0 && enter(self, wanted, wanted->options & TAKE_NEW, &rival) > 0) {
        POBJ_PAUSE("handle: entered");
        if ((wrapper = wrapper_allocate(cls, &self->head)))
            pobj_publish_wrapped(&self->head, wrapper);
        if ((*created = wrapper && give_watch(self)))
            open_handle(self, wanted);
        else
            table_remove(self);
        Py_CLEAR(rival);
    }
    if (!wrapper) {
        empty(self);
        tree_leave(self);
        pobj_discard(&self->head);
        return rival;
    }
    if (!*created)
        Py_CLEAR(wrapper);
    return wrapper;
}

/* Takes over the wrapper that the address already had. */
static PyObject *check_found(PyObject *wrapper, const request *wanted, PyObject *owner)
{
    handle *found = as_handle(wrapper);
    if ((wanted->options & TAKE_NEW) && !is_counted(wanted->kind) && has_free(found))
        PyErr_Format(PyExc_ValueError, "the new pointer 0x%zx already belongs to a live %s",
                     (size_t)wanted->address, Py_TYPE(wrapper)->tp_name);
    else if (is_handle(owner) && found->top != found && !is_counted(found->kind) &&
             (atomic_load(&as_handle(owner)->state) & HANDLE_READY) &&
             found->top != as_handle(owner)->top)
        PyErr_Format(PyExc_ValueError,
                     "the pointer 0x%zx already has a %s, whose owner is unrelated to this %s",
                     (size_t)wanted->address, Py_TYPE(wrapper)->tp_name, Py_TYPE(owner)->tp_name);
    else
        return wrapper;
    if (wanted->options & TAKE_A_USE)
        end_use(found, NULL);
    Py_DECREF(wrapper);
    return NULL;
}

static PyObject *find_or_make(PyTypeObject *cls, request *wanted, PyObject *owner, taking *outcome)
{
    bool *created = &outcome->is_created;
    bool counted = is_counted(wanted->kind) && !(wanted->options & TAKE_PART),
         given = wanted->options & TAKE_NEW, has_one = given;
    PyObject *family = kind_item(wanted->kind, KIND_FAMILY);
    PyObject *wrapper = given ? NULL : table_find(family, wanted->address, false);
    if (!wrapper) {
        pace();
        PyObject *retained = NULL;
        if (use_owner(wanted, owner) == 0 && counted && !given)
            has_one = (retained = call_with_pointer(wanted->kind, KIND_RETAIN, wanted->pointer));
        Py_XDECREF(retained);
        while (!PyErr_Occurred() && (wrapper = create(cls, wanted, created)) && !*created &&
               (wanted->options & TAKE_A_USE) && !begin_use(as_handle(wrapper)))
            Py_CLEAR(wrapper); /* closed just now, and so it will make way */
    }
    /* A caller of of() keeps what it gave if that fails. */
    if (has_one && !wrapper && (!given || (wanted->options & TAKE_DECLARED)) &&
        (counted || !PyErr_ExceptionMatches(PyExc_ValueError)))
        give_up_pointer(wanted, outcome);
    if (has_one && wrapper && !*created && counted)
        free_loose(wanted->kind, wanted->pointer); /* the handle has a count of its own */
    if (wanted->owner)
        end_use(wanted->owner, NULL);
    return wrapper && !*created ? check_found(wrapper, wanted, owner) : wrapper;
}

PyObject *find_or_create(PyTypeObject *cls, PyObject *pointer, PyObject *owner, int options,
                         taking *outcome)
{
    request wanted = {.kind = kind_of(cls),
                      .pointer = pointer,
                      .options = options | (options & TAKE_NEW ? 0 : TAKE_FOUND)};
    PyObject *wrapper = NULL;
    if (!wanted.kind)
        return NULL;
    if (options == TAKE_NEW && !is_counted(wanted.kind))
        PyErr_Format(PyExc_TypeError, "steal=True is for a class with retain=, which %s is not",
                     cls->tp_name);
    else if (native_type_of_class(cls) != &handle_type || (cls->tp_flags & Py_TPFLAGS_IS_ABSTRACT))
        PyErr_Format(PyExc_TypeError, "cannot create %s instances: it is abstract", cls->tp_name);
    else if ((wanted.form = read_pointer(pointer, &wanted.address)) >= 0)
        wrapper = wanted.address ? find_or_make(cls, &wanted, owner, outcome) : Py_NewRef(Py_None);
    Py_DECREF(wanted.kind);
    return wrapper;
}

int take_setup(void)
{
    pobj_type_enlist(&handle_type);
    kind_attribute = PyUnicode_InternFromString("__handle__");
    return kind_attribute ? 0 : -1;
}
