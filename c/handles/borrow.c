/* Uses that Python objects stand for: the with block of borrow(), and the memory of bind.view().
 *
 * While such an object has uses it is in its handle's list, with the thread that began them, so
 * that a wait can tell whom it would be waiting for. The list and the counts are under the handle's
 * lock, since a generator can take a borrow to any thread. */
#include "lifetime.h"

typedef struct Borrow {
    PyObject_HEAD
    PyObject *wrapper;
    size_t uses;
    uint64_t thread;
    struct Borrow *next, **link_to_self;
    bool locks;
} Borrow;

typedef struct {
    Borrow borrow; /* with one use for each buffer that it has exported */
    void *data;
    Py_ssize_t size;
    bool writable;
} View;

static bool begin(Borrow *self, thread *me)
{
    handle *used = as_handle(self->wrapper);
    pobj_lock_take(&used->head.lock);
    bool begun = begin_use(used);
    if (begun && !self->uses++) {
        self->thread = me->id;
        if ((self->next = used->borrows))
            self->next->link_to_self = &self->next;
        *(self->link_to_self = &used->borrows) = self;
    }
    pobj_lock_drop(&used->head.lock);
    return begun;
}

static bool end(Borrow *self)
{
    handle *used = as_handle(self->wrapper);
    pobj_lock_take(&used->head.lock);
    bool had_one = self->uses;
    if (had_one && !--self->uses && (*self->link_to_self = self->next))
        self->next->link_to_self = self->link_to_self;
    bool was_last = had_one && atomic_fetch_sub(&used->state, HANDLE_USE) < 2 * HANDLE_USE;
    pobj_lock_drop(&used->head.lock);
    if (was_last)
        settle(used, NULL);
    if (had_one && self->locks && used->tree)
        unlock_tree(used->tree, this_thread(), NULL);
    return had_one;
}

void borrow_end_all(PyObject *borrow)
{
    while (end((Borrow *)borrow)) {
    }
}

void tally_uses(handle *self, thread *me, use_tally *tally)
{
    pobj_lock_take(&self->head.lock);
    uint64_t state = atomic_load(&self->state), calls = state / HANDLE_USE;
    for (Borrow *each = self->borrows; each; each = each->next) {
        calls -= each->uses;
        if (Py_IS_TYPE(each, &View_Type)) {
            tally->views += each->uses;
        } else if (each->thread == me->id) {
            tally->own += each->uses;
        } else if (thread_is_lost(each->thread)) {
            tally->lost += each->uses;
        } else {
            tally->others += each->uses;
            tally->other_thread = each->thread;
        }
    }
    pobj_lock_drop(&self->head.lock);
    calls -= !(state & HANDLE_CLOSED);
    for (frame *call = me->top; call; call = call->outer)
        for (size_t i = 0; i < call->used_count; i++)
            if (call->used[i] == self)
                calls--, tally->own++;
    /* Neither a call nor a close says which thread it is on. */
    if (me->unlisted && (state & HANDLE_CLOSED))
        tally->own += calls;
    else
        *(is_inherited(self) || Py_IsFinalizing() ? &tally->lost : &tally->others) += calls;
}

/* ---- borrow() ---- */

static Borrow *allocate(PyTypeObject *cls, PyObject *wrapper, bool locks)
{
    Borrow *self = PyObject_GC_New(Borrow, cls);
    if (self) {
        self->wrapper = Py_NewRef(wrapper);
        self->uses = 0;
        self->locks = locks;
        PyObject_GC_Track(self);
    }
    return self;
}

PyObject *borrow_new(PyObject *wrapper, bool locks)
{
    return (PyObject *)allocate(&Borrow_Type, wrapper, locks);
}

static POBJ_APART int take_lock(handle *used, thread *me)
{
    if (!is_open(used))
        return refuse_use(used, "this"), -1;
    if (!is_on_its_thread(used, me))
        return refuse_thread(used, "borrow(): this");
    creator_catch_up(me);
    return used->tree ? tree_lock_root_of(used->tree, me, "borrow") : 0;
}

static PyObject *borrow_enter(PyObject *object, PyObject *Py_UNUSED(ignored))
{
    Borrow *self = (Borrow *)object;
    handle *used = as_handle(self->wrapper);
    thread *me = this_thread();
    if (self->locks && take_lock(used, me) < 0)
        return NULL;
    if (!begin(self, me)) {
        if (self->locks && used->tree)
            unlock_tree(used->tree, me, NULL);
        return refuse_use(used, "this");
    }
    PyObject *pointer = lent_pointer(used);
    if (!pointer)
        end(self);
    return pointer;
}

static PyObject *borrow_exit(PyObject *self, PyObject *const *Py_UNUSED(args),
                             Py_ssize_t Py_UNUSED(count))
{
    return end((Borrow *)self)
               ? Py_NewRef(Py_None)
               : PyErr_Format(PyExc_RuntimeError, "this borrow has not begun, or has ended");
}

static int borrow_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Borrow *)self)->wrapper);
    return 0;
}

/* A Ctrl-C can come between a with block's __enter__ and the point from which __exit__ is sure. */
static void borrow_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    if (((Borrow *)self)->uses) /* no other thread can change that now */
        borrow_end_all(self);
    Py_DECREF(((Borrow *)self)->wrapper);
    PyObject_GC_Del(self);
}

static PyMethodDef borrow_methods[] = {
    {"__enter__", borrow_enter, METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(borrow_exit), METH_FASTCALL, NULL},
    {0},
};

PyTypeObject Borrow_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Borrow",
    .tp_basicsize = sizeof(Borrow),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_methods = borrow_methods,
    .tp_traverse = borrow_traverse,
    .tp_dealloc = borrow_dealloc,
};

/* ---- bind.view() ---- */

static int view_export(PyObject *object, Py_buffer *buffer, int flags)
{
    View *self = (View *)object;
    buffer->obj = NULL;
    if (!begin(&self->borrow, this_thread()))
        return refuse_use(as_handle(self->borrow.wrapper), "view(): this"), -1;
    if (PyBuffer_FillInfo(buffer, object, self->data, self->size, !self->writable, flags) == 0)
        return 0;
    end(&self->borrow);
    return -1;
}

static void view_release(PyObject *self, Py_buffer *Py_UNUSED(buffer)) { end((Borrow *)self); }

PyTypeObject View_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.View",
    .tp_basicsize = sizeof(View),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_as_buffer = &(PyBufferProcs){view_export, view_release},
    .tp_traverse = borrow_traverse,
    .tp_dealloc = borrow_dealloc,
};

static PyObject *make_view(PyObject *Py_UNUSED(module), PyObject *args)
{
    static char nothing;
    PyObject *wrapper, *pointer;
    Py_ssize_t size;
    uintptr_t address;
    int writable;
    if (!PyArg_ParseTuple(args, "OOnp:view", &wrapper, &pointer, &size, &writable) ||
        read_pointer(pointer, &address) < 0)
        return NULL;
    if (!is_handle(wrapper))
        return PyErr_Format(PyExc_TypeError, "view() needs a Handle, not %T", wrapper);
    if (size < 0 || (size && !address))
        return PyErr_Format(PyExc_ValueError, "view() cannot show %zd bytes at 0x%zx", size,
                            (size_t)address);
    View *self = (View *)allocate(&View_Type, wrapper, false);
    if (!self)
        return NULL;
    self->data = address ? (void *)address : &nothing;
    self->size = size;
    self->writable = writable;
    PyObject *view = PyMemoryView_FromObject((PyObject *)self);
    Py_DECREF(self);
    return view;
}

/* ---- For pyobjpreserve.debug ---- */

static PyObject *count_uses(PyObject *Py_UNUSED(module), PyObject *wrapper)
{
    size_t views = 0, borrows = 0;
    if (!is_handle(wrapper))
        return PyErr_Format(PyExc_TypeError, "only a Handle has uses");
    handle *self = as_handle(wrapper);
    pobj_lock_take(&self->head.lock);
    uint64_t state = atomic_load(&self->state);
    for (Borrow *each = self->borrows; each; each = each->next)
        *(Py_IS_TYPE(each, &View_Type) ? &views : &borrows) += each->uses;
    pobj_lock_drop(&self->head.lock);
    bool is_open = (state & (HANDLE_READY | HANDLE_CLOSED)) == HANDLE_READY;
    PyObject *name = atomic_load(&self->last_call);
    return Py_BuildValue("nnnOO", views, borrows, state / HANDLE_USE - views - borrows - is_open,
                         name ? name : Py_None,
                         (state & (HANDLE_DUE | HANDLE_FREED)) == HANDLE_DUE ? Py_True : Py_False);
}

PyMethodDef borrow_functions[] = {
    {"make_view", make_view, METH_VARARGS, NULL},
    {"count_uses", count_uses, METH_O, NULL},
    {0},
};
