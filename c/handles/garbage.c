/* Freeing a handle that nothing refers to any more, while it is still whole (G13).
 *
 * After a drop, handle_dealloc() runs `free` between __del__ and the clearing of the attributes.
 *
 * In a collection, `free` belongs after all finalizers and before anything is cleared, and CPython
 * has no hook there. So when a handle's watch says that it is garbage, DEBUG_SAVEALL is turned on
 * for the rest of that collection. CPython then puts the garbage that its finalizers did not revive
 * in gc.garbage, whole. At the end we take it out again, close its handles, and clear it
 * (clearing.c). A handle that was revived is not in that list, and stays open.
 *
 * The variables here belong to the collecting thread. */
#include "lifetime.h"

enum { DEBUG_SAVEALL = 32 };

static PyObject *saved_garbage, *get_debug, *set_debug; /* of the gc module */
static bool has_heard;
static PyObject *choose_at_exit;

/* ---- Drops ---- */

static bool must_be_freed(PyObject *self)
{
    return is_handle(self) &&
           (atomic_load(&as_handle(self)->state) & (HANDLE_READY | HANDLE_FREED)) == HANDLE_READY;
}

static bool is_revived_by_finalizer(PyObject *self)
{
    if (!Py_TYPE(self)->tp_finalize)
        return false;
    PyObject_GC_Track(self);
    if (PyObject_CallFinalizerFromDealloc(self) < 0)
        return true;
    PyObject_GC_UnTrack(self);
    return false;
}

/* In place of CPython's subtype_dealloc, which has no hook that is sure to run before it clears the
 * attributes: __del__ can be overridden, and is called only once. */
static void handle_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_TRASHCAN_BEGIN(self, handle_dealloc) if (is_revived_by_finalizer(self))
    {
        /* It stays open. */
    }
    else if (must_be_freed(self))
    {
        free_dropped(as_handle(self));
        Py_DECREF(self); /* and so comes here again, once any thread that has it is done */
    }
    else
    {
        PyTypeObject *cls = Py_TYPE(self);
        PyObject_ClearWeakRefs(self);
        cls->tp_clear(self);
        wrapper_dealloc(self);
        Py_DECREF(cls);
    }
    Py_TRASHCAN_END
}

/* ---- Collections ---- */

/* Sets or clears DEBUG_SAVEALL, and returns whether that changed it. */
static bool switch_saving(bool on)
{
    PyObject *old = PyObject_CallNoArgs(get_debug);
    long flags = old ? PyLong_AsLong(old) : 0,
         wanted = (flags & ~DEBUG_SAVEALL) | on * DEBUG_SAVEALL;
    PyObject *done = old && wanted != flags ? PyObject_CallFunction(set_debug, "l", wanted) : NULL;
    PyErr_Clear();
    Py_XDECREF(old);
    Py_XDECREF(done);
    return done;
}

/* If the program has set the flag itself, then it keeps its garbage, and nothing is freed. */
static void start_saving(void)
{
    first_saved = PyList_Size(saved_garbage);
    saving_to = switch_saving(true) ? saved_garbage : NULL;
}

static bool watch_is_cleared(handle *each) { return refcount_weakref_is_dead(each->watch); }

static bool is_any(handle *Py_UNUSED(each)) { return true; }

static PyObject *on_watch_cleared(PyObject *Py_UNUSED(self), PyObject *const *args, size_t count,
                                  PyObject *Py_UNUSED(names))
{
    uint64_t collector = atomic_load(&collecting_thread);
    if (collector == this_thread()->id) {
        unfreed_garbage++;
        if (!has_heard && !saving_to)
            start_saving();
        has_heard = true;
    } else if (!collector && PyVectorcall_NARGS(count) && Py_REFCNT(args[0]) > 1) {
        /* This collection will not tell us of its end. All is whole now, so it is the best time
         * left. The first call deals with every handle, and lets go of their watches. */
        wrapper_list garbage = {0};
        table_select(watch_is_cleared, &garbage);
        for (size_t i = 0; i < garbage.count; i++)
            close_quietly(as_handle(garbage.items[i]), NULL);
        list_drop(&garbage);
    }
    Py_RETURN_NONE;
}

static void on_beginning(void)
{
    atomic_store(&collecting_thread, this_thread()->id);
    if (choose_at_exit)
        start_saving();
}

/* A memoryview that outlived its handle's free would show freed memory. */
static void release_view(PyObject *object)
{
    PyObject *exporter = PyObject_GetAttrString(object, "obj");
    if (exporter && Py_IS_TYPE(exporter, &View_Type))
        Py_XDECREF(PyObject_CallMethod(object, "release", NULL));
    Py_XDECREF(exporter);
    PyErr_Clear(); /* it is released already, or it has exports, which are garbage too */
}

static void end_uses_among(PyObject *garbage)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(garbage); i++)
        if (PyMemoryView_Check(PyList_GET_ITEM(garbage, i)))
            release_view(PyList_GET_ITEM(garbage, i));
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(garbage); i++) {
        PyObject *object = PyList_GET_ITEM(garbage, i);
        if (Py_IS_TYPE(object, &Borrow_Type) || Py_IS_TYPE(object, &View_Type))
            borrow_end_all(object);
    }
}

/* Any code can add to gc.garbage, but only the collector clears a watch. */
static bool is_condemned_handle(PyObject *object)
{
    if (!must_be_freed(object))
        return false;
    pobj_lock_take(&native_of(object)->lock);
    bool is_cleared = watch_is_cleared(as_handle(object));
    pobj_lock_drop(&native_of(object)->lock);
    return is_cleared;
}

static bool has_edges(PyObject *wrapper)
{
    return atomic_load(&native_of(wrapper)->flags) & POBJ_LINKED;
}

/* A list of wrappers with the handles to close, in the order of G11. NULL if any order will do. */
static PyObject *put_in_order(wrapper_list *wrappers, bool needs_order, PyObject *choose)
{
    wrapper_list all = {0};
    if (!needs_order && !choose)
        return NULL;
    thread *me = this_thread();
    PyObject *pending = shelter_begin(me), *ordered = NULL;
    shelter_from_signals();
    if (choose)
        table_select(is_any, &all);
    PyObject *garbage = list_copy(wrappers), *handles = list_export(&all);
    if (garbage && handles)
        ordered = PyObject_CallFunctionObjArgs(choose ? choose : helpers.in_order, garbage,
                                               choose ? handles : NULL, NULL);
    if (!ordered)
        report_error(NULL, PyErr_GetRaisedException(), Py_None);
    Py_XDECREF(garbage);
    Py_XDECREF(handles);
    shelter_end(me, pending);
    return ordered;
}

/* The collector has cleared the weakref through which a base tells this class of its changes. So
 * the class must no longer cache what it looks up. */
static void stop_caching(PyTypeObject *cls)
{
    enum { ALL_VERSIONS_USED = 30000 };
    PyType_Modified(cls);
    cls->tp_versions_used = ALL_VERSIONS_USED;
}

static void close_handles_among(PyObject *garbage, PyObject *choose)
{
    wrapper_list wrappers = {0};
    size_t count = 0;
    bool has_order = false;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(garbage); i++) {
        PyObject *object = PyList_GET_ITEM(garbage, i);
        bool is_due = is_condemned_handle(object);
        count += is_due;
        if (PyType_Check(object))
            stop_caching((PyTypeObject *)object);
        has_order |= is_due && has_edges(object);
        if (is_due || (has_native(object) && has_edges(object)))
            list_add(&wrappers, object);
    }
    end_uses_among(garbage);
    PyObject *ordered = put_in_order(&wrappers, has_order && count > 1, choose);
    list_drop(&wrappers);
    for (PyObject *list = ordered ? ordered : garbage; list;
         list = list == ordered ? garbage : NULL)
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
            if ((choose ? must_be_freed : is_condemned_handle)(PyList_GET_ITEM(list, i)))
                close_quietly(as_handle(PyList_GET_ITEM(list, i)), NULL);
    Py_XDECREF(ordered);
}

static void renew_cleared_watches(void)
{
    wrapper_list revived = {0};
    table_select(watch_is_cleared, &revived);
    for (size_t i = 0; i < revived.count; i++)
        if (renew_watch(as_handle(revived.items[i])) < 0)
            PyErr_Clear(); /* out of memory: it is freed when it is dropped, whole or not */
    list_drop(&revived);
}

static void on_ending(void)
{
    PyObject *garbage = NULL, *choose = choose_at_exit;
    if (saving_to) {
        saving_to = NULL;
        choose_at_exit = NULL;
        switch_saving(false);
        garbage = PyList_GetSlice(saved_garbage, first_saved, PY_SSIZE_T_MAX);
        if (garbage && PyList_SetSlice(saved_garbage, first_saved, PY_SSIZE_T_MAX, NULL) == 0)
            PyObject_GC_UnTrack(garbage);
        else
            Py_CLEAR(garbage);
        PyErr_Clear();
    }
    if (garbage)
        close_handles_among(garbage, choose);
    /* From here on nothing of the garbage may be found. */
    atomic_store(&collecting_thread, UINT64_MAX);
    if (garbage) {
        Py_XDECREF(choose);
        clear_garbage(garbage);
    }
    if (unfreed_garbage)
        renew_cleared_watches();
    unfreed_garbage = 0;
    has_heard = false;
    atomic_store(&collecting_thread, 0);
}

/* ---- For _handles ---- */

static PyObject *free_all_at_exit(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *choose, *keeper;
    if (!PyArg_ParseTuple(args, "OO!", &choose, &PyList_Type, &keeper))
        return NULL;
    if (!Py_IsFinalizing())
        return PyErr_Format(PyExc_RuntimeError, "the interpreter is not exiting");
    Py_XSETREF(choose_at_exit, Py_NewRef(choose));
    creator_catch_up(this_thread());
    PyList_Clear(keeper);
    collect_at_exit();
    /* No collection could run, or the program saves its garbage. Either way all is still whole. */
    PyObject *nothing = choose_at_exit ? PyList_New(0) : NULL;
    if (nothing) {
        Py_CLEAR(choose_at_exit);
        close_handles_among(nothing, choose);
        Py_DECREF(nothing);
    }
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *unfreed_handles(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    wrapper_list all = {0};
    table_select(has_free, &all);
    return list_export(&all);
}

static PyObject *finalize(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (!Py_IsFinalizing())
        return PyErr_Format(PyExc_RuntimeError, "the interpreter is not exiting");
    PyObject_CallFinalizer(object);
    Py_RETURN_NONE;
}

static PyObject *having_finalizers(PyObject *Py_UNUSED(module), PyObject *objects)
{
    PyObject *all = PySequence_Tuple(objects), *found = all ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; found && i < PyTuple_GET_SIZE(all); i++) {
        PyObject *each = PyTuple_GET_ITEM(all, i);
        if (Py_TYPE(each)->tp_finalize && PyList_Append(found, each) < 0)
            Py_CLEAR(found);
    }
    Py_XDECREF(all);
    return found;
}

PyMethodDef garbage_functions[] = {
    {"free_all_at_exit", free_all_at_exit, METH_VARARGS, NULL},
    {"unfreed_handles", unfreed_handles, METH_NOARGS, NULL},
    {"finalize", finalize, METH_O, NULL},
    {"having_finalizers", having_finalizers, METH_O, NULL},
    {0},
};

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
} WatchCallback;

static PyTypeObject WatchCallback_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.WatchCallback",
    .tp_basicsize = sizeof(WatchCallback),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(WatchCallback, call),
};

/* Static and so immortal: threads that make handles do not share its count. */
static WatchCallback callback = {PyObject_HEAD_INIT(&WatchCallback_Type) on_watch_cleared};

int garbage_setup(void)
{
    if (!(saved_garbage = import_attribute("gc", "garbage")) ||
        !(get_debug = import_attribute("gc", "get_debug")) ||
        !(set_debug = import_attribute("gc", "set_debug")) || PyType_Ready(&WatchCallback_Type) < 0)
        return -1;
    watch_callback = (PyObject *)&callback;
    dealloc_of_handles = handle_dealloc;
    collection_began = on_beginning;
    collection_is_ending = on_ending;
    return 0;
}
