/* Cycle collection through native edges.
 *
 * One pin stands for any number of native edges, so a wrapper's tp_traverse cannot report them.
 * Instead, from the collector's "start" callback to its "stop", the native graph is mirrored by
 * proxies that hold real references:
 *
 * 1. From the wrappers that have edges, walk the graph. Hold and flag each object, then count the
 *    edges into it.
 * 2. Each object gets a proxy that refers to its children's proxies and to its wrapper. The wrapper
 *    refers to the proxy, and the mirror owns one more reference to it.
 * 3. An object whose strong count is not exactly edges + wrapper + mirror has an owner that we
 *    cannot see, and starts out touched. Any other proxy also reports the pin.
 * 4. Every route to a strong reference touches a flagged object (pobj_touch).
 * 5. An untouched proxy visits itself, cancelling the mirror's reference. That is the one answer
 *    that can change between the collector's passes, and the change only keeps things alive.
 * 6. An upgrade of a flagged object asks a weakref to its proxy whether it is garbage. Clearing a
 *    proxy empties its object's fields, and letting go of the mirror then frees the cycle. */
#include "runtime.h"

typedef struct {
    PyObject_VAR_HEAD
    pobj_object *object; /* NULL once the mirror is gone */
    PyObject *wrapper;
    bool reports_pin;
    PyObject *children[];
} Proxy;

typedef struct {
    pobj_object *object; /* held */
    Proxy *proxy;
    PyObject *weakref; /* to the proxy, if the object had weak references */
    uint32_t edges_in, edges_out;
} entry;

typedef struct {
    entry *entries;
    uint32_t *edges; /* entry indexes: the first entry's children, then the second's, ... */
    size_t size, capacity, edge_count, edge_capacity;
} mirror;

static mirror current;
static _Atomic bool busy;        /* in the callback, which Python code could also call */
static _Atomic unsigned changes; /* odd while the mirror's references and flags may disagree */
static pobj_lock complete_lock;
static bool complete; /* under complete_lock: other threads may read `current` */

/* ---- Proxies ---- */

static int proxy_traverse(PyObject *self, visitproc visit, void *arg)
{
    Proxy *proxy = (Proxy *)self;
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++)
        Py_VISIT(proxy->children[i]);
    Py_VISIT(proxy->wrapper);
    if (proxy->reports_pin)
        Py_VISIT(proxy->wrapper);
    if (proxy->object && !(atomic_load(&proxy->object->flags) & POBJ_TOUCHED))
        Py_VISIT(self);
    return 0;
}

/* The mark outlasts the mirror, for an upgrade that was under way and for revived garbage. */
static void proxy_finalize(PyObject *self)
{
    pobj_object *object = ((Proxy *)self)->object;
    if (object && POBJ_WEAK(atomic_load(&object->word)) > 1)
        atomic_fetch_or(&object->flags, POBJ_CONDEMNED);
}

static int proxy_clear(PyObject *self)
{
    proxy_finalize(self);
    if (((Proxy *)self)->object)
        pobj_clear(((Proxy *)self)->object);
    return 0;
}

/* let_go has emptied it. */
static void proxy_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    if (PyType_SUPPORTS_WEAKREFS(Py_TYPE(self)))
        PyObject_ClearWeakRefs(self);
    PyObject_GC_Del(self);
}

#define PROXY_TYPE(flags)                                                                          \
    {PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pyobjpreserve._runtime.Proxy",                      \
     .tp_basicsize = sizeof(Proxy),                                                                \
     .tp_itemsize = sizeof(PyObject *),                                                            \
     .tp_traverse = proxy_traverse,                                                                \
     .tp_finalize = proxy_finalize,                                                                \
     .tp_clear = proxy_clear,                                                                      \
     .tp_dealloc = proxy_dealloc,                                                                  \
     .tp_flags =                                                                                   \
         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION | flags}

/* Few objects have weak references, and a proxy that allows none is smaller. */
static PyTypeObject Proxy_Type = PROXY_TYPE(0),
                    AskableProxy_Type = PROXY_TYPE(Py_TPFLAGS_MANAGED_WEAKREF);

/* ---- Step 1: the walk ---- */

static bool reserve_entries(size_t more)
{
    return pobj_reserve((void **)&current.entries, &current.capacity, current.size, more,
                        sizeof(entry));
}

/* Takes over a reference. A touch from before this moment shows in the count instead. */
static void enter(pobj_object *object)
{
    object->mirror_index = (uint32_t)current.size;
    current.entries[current.size++] = (entry){.object = object};
    uint32_t flags = atomic_load(&object->flags);
    while (!atomic_compare_exchange_weak(&object->flags, &flags,
                                         (flags & ~(uint32_t)POBJ_TOUCHED) | POBJ_MIRRORED)) {
    }
}

static void count_edge(pobj_field *field, const char *Py_UNUSED(label), int64_t Py_UNUSED(index),
                       void *count)
{
    *(size_t *)count += pobj_target(*field) && !pobj_is_weak(*field);
}

static void follow_edge(pobj_field *field, const char *Py_UNUSED(label), int64_t Py_UNUSED(index),
                        void *Py_UNUSED(arg))
{
    pobj_object *child = pobj_target(*field);
    if (!child || pobj_is_weak(*field))
        return;
    uint32_t flags = atomic_load(&child->flags);
    if (!(flags & POBJ_MIRRORED)) {
        if (!(flags & POBJ_LINKED) && !(atomic_load(&child->word) & POBJ_WRAPPED))
            return; /* no edges and no wrapper: it is in no cycle */
        pobj_retain(child);
        enter(child);
    }
    current.entries[child->mirror_index].edges_in++;
    current.edges[current.edge_count++] = child->mirror_index;
}

static bool follow_edges(size_t index)
{
    pobj_object *object = current.entries[index].object;
    size_t count = 0, before = current.edge_count;
    pobj_lock_take(&object->lock);
    pobj_visit(object, count_edge, &count);
    bool fits =
        reserve_entries(count) && pobj_reserve((void **)&current.edges, &current.edge_capacity,
                                               before, count, sizeof *current.edges);
    if (fits && count)
        pobj_visit(object, follow_edge, NULL);
    pobj_lock_drop(&object->lock);
    current.entries[index].edges_out = (uint32_t)(current.edge_count - before);
    return fits;
}

static bool seize_root(pobj_object *object)
{
    if (!(atomic_load(&object->word) & POBJ_WRAPPED))
        return false;
    size_t count = 0;
    pobj_lock_take(&object->lock);
    if (atomic_load(&object->word) & POBJ_WRAPPED) /* else destruction may be emptying it */
        pobj_visit(object, count_edge, &count);
    pobj_lock_drop(&object->lock);
    return count && seize(object);
}

static bool walk(void)
{
    pobj_object **roots;
    size_t count;
    atomic_fetch_add(&changes, 1);
    bool rooted = seize_all(true, seize_root, &roots, &count) == POBJ_OK && reserve_entries(count);
    for (size_t i = 0; rooted && i < count; i++)
        enter(roots[i]);
    bool ok = rooted;
    for (size_t i = 0; ok && i < current.size; i++)
        ok = follow_edges(i);
    atomic_fetch_add(&changes, 1);
    for (size_t i = 0; !rooted && i < count; i++)
        pobj_release(roots[i]);
    free(roots);
    return ok;
}

/* ---- Steps 2 and 3 ---- */

static bool make_proxy(entry *item)
{
    uint64_t word = atomic_load(&item->object->word);
    Proxy *proxy = item->proxy = PyObject_GC_NewVar(
        Proxy, POBJ_WEAK(word) == 1 ? &Proxy_Type : &AskableProxy_Type, item->edges_out);
    if (!proxy)
        return false;
    memset(&proxy->object, 0,
           sizeof *proxy - offsetof(Proxy, object) + item->edges_out * sizeof(PyObject *));
    PyObject_GC_Track(proxy); /* PyType_GenericAlloc would add a spare item */
    bool wrapped = word & POBJ_WRAPPED;
    bool accounted = POBJ_STRONG(word) == (uint64_t)item->edges_in + wrapped + 1;
    if (!accounted)
        pobj_touch(item->object);
    if (wrapped) {
        proxy->wrapper = Py_NewRef(atomic_load(&item->object->wrapper));
        proxy->reports_pin = accounted;
        Py_INCREF(proxy); /* the wrapper's: see mirror_proxy_of */
    }
    /* A weak reference that is made after this read touches the object. */
    return POBJ_WEAK(word) == 1 || (item->weakref = PyWeakref_NewRef((PyObject *)proxy, NULL));
}

static void set_complete(bool value)
{
    pobj_lock_take(&complete_lock);
    complete = value;
    pobj_lock_drop(&complete_lock);
}

static bool build(void)
{
    if (!walk())
        return false;
    POBJ_PAUSE("mirror: walked");
    for (size_t i = 0; i < current.size; i++)
        if (!make_proxy(&current.entries[i]))
            return false;
    const uint32_t *edge = current.edges;
    for (entry *item = current.entries; item < current.entries + current.size; item++) {
        for (uint32_t i = 0; i < item->edges_out; i++)
            item->proxy->children[i] = Py_NewRef(current.entries[*edge++].proxy);
        item->proxy->object = item->object;
    }
    set_complete(true);
    return true;
}

/* ---- The end of a collection ---- */

static void let_go(pobj_object *object)
{
    PyObject *wrapper = NULL;
    /* The flag and the reference go together for mirror_free_word. The release runs no other code
     * meanwhile, because we hold the wrapper. It can wait for the interpreter, so no lock is held.
     */
    atomic_fetch_add(&changes, 1);
    atomic_fetch_and(&object->flags, ~(uint32_t)(POBJ_MIRRORED | POBJ_TOUCHED));
    if (atomic_load(&object->word) & POBJ_WRAPPED) {
        wrapper = Py_NewRef(atomic_load(&object->wrapper));
        pobj_release(object);
    }
    atomic_fetch_add(&changes, 1);
    if (wrapper)
        Py_DECREF(wrapper);
    else
        pobj_release(object);
}

static void dismantle(void)
{
    set_complete(false);
    mirror old = current;
    current = (mirror){0};
    for (size_t i = 0; i < old.size; i++) {
        Proxy *proxy = old.entries[i].proxy;
        if (!proxy)
            break;
        proxy->object = NULL;
        for (Py_ssize_t j = 0; j < Py_SIZE(proxy); j++)
            Py_CLEAR(proxy->children[j]);
        if (proxy->wrapper)
            Py_DECREF(proxy);
        Py_CLEAR(proxy->wrapper); /* still pinned */
    }
    for (size_t i = 0; i < old.size; i++) {
        Py_XDECREF(old.entries[i].weakref);
        Py_XDECREF(old.entries[i].proxy);
        let_go(old.entries[i].object);
    }
    free(old.entries);
    free(old.edges);
}

/* ---- What other threads ask ---- */

/* A member for this would make every wrapper a size larger. No lock is needed: traversal happens
 * under the GIL, or with the world stopped. */
PyObject *mirror_proxy_of(PyObject *wrapper)
{
    if (!complete || !current.size || !(atomic_load(&native_of(wrapper)->flags) & POBJ_MIRRORED))
        return NULL;
    Proxy *proxy = current.entries[native_of(wrapper)->mirror_index].proxy;
    return proxy->wrapper == wrapper ? (PyObject *)proxy : NULL;
}

bool pobj_host_condemned(pobj_object *object)
{
    attachment ticket;
    if (!attach(&ticket))
        return true;
    PyObject *proxy = NULL;
    bool condemned = false;
    pobj_lock_take(&complete_lock);
    if (complete && (atomic_load(&object->flags) & POBJ_MIRRORED)) {
        PyObject *weakref = current.entries[object->mirror_index].weakref;
        condemned = weakref && PyWeakref_GetRef(weakref, &proxy) <= 0;
    }
    pobj_lock_drop(&complete_lock);
    Py_XDECREF(proxy);
    detach(&ticket);
    return condemned;
}

uint64_t mirror_free_word(pobj_object *object)
{
    for (;;) {
        unsigned before = atomic_load(&changes);
        uint64_t word = atomic_load(&object->word) - (atomic_load(&object->flags) & POBJ_MIRRORED);
        if (before % 2 == 0 && before == atomic_load(&changes))
            return word;
        Py_BEGIN_ALLOW_THREADS
        pobj_thread_yield();
        Py_END_ALLOW_THREADS
    }
}

/* A change that another thread had begun never ends. */
static void after_fork_in_child(void) { atomic_fetch_and(&changes, ~1u); }

/* ---- The collector's callback ---- */

static bool is_full_collection(PyObject *info)
{
#ifdef Py_GIL_DISABLED
    (void)info;
    return true; /* whatever generation it reports */
#else
    PyObject *generation;
    if (PyDict_GetItemStringRef(info, "generation", &generation) < 0)
        PyErr_Clear(); /* out of memory */
    int overflow;
    bool full = generation && PyLong_Check(generation) &&
                PyLong_AsLongAndOverflow(generation, &overflow) == 2;
    Py_XDECREF(generation);
    return full;
#endif
}

static PyObject *on_collection(PyObject *Py_UNUSED(self), PyObject *args)
{
    PyObject *phase, *info;
    if (!PyArg_ParseTuple(args, "UO!", &phase, &PyDict_Type, &info))
        return NULL;
    if (atomic_exchange(&busy, true))
        Py_RETURN_NONE;
    dismantle(); /* at "start" too, in case the last "stop" never came */
    if (PyUnicode_EqualToUTF8(phase, "start")) {
        pobj_deferred_run(gate_is_open);
        if (is_full_collection(info) && !build()) {
            PyErr_Clear(); /* out of memory: native cycles wait for the next collection */
            dismantle();
        }
    }
    atomic_store(&busy, false);
    Py_RETURN_NONE;
}

PyMethodDef mirror_callback = {"pyobjpreserve_mirror", on_collection, METH_VARARGS, NULL};

int mirror_setup(void)
{
    if (PyType_Ready(&Proxy_Type) < 0 || PyType_Ready(&AskableProxy_Type) < 0)
        return -1;
    if (pobj_on_fork(NULL, NULL, after_fork_in_child) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    return register_callback("gc", "callbacks", "append", &mirror_callback);
}
