/* Showing native edges to the cycle collector.
 *
 * One pin stands for any number of native edges, and detached threads change them even while the
 * world is stopped. So from the collector's "start" callback to its "stop", a snapshot of the edges
 * owns real references, which tp_traverse reports:
 *
 * 1. An object's face is its wrapper or, if it has none, a proxy. Each edge in the snapshot owns a
 *    reference to its target's face, which the face of the edge's holder reports.
 * 2. That leaves the pin, or the mirror's own reference to a proxy. A face reports that one by
 *    visiting itself, if its strong count is just what the counted edges explain at that moment.
 *    Any other owner therefore keeps it, and a reference that has come and gone leaves no trace.
 * 3. A count can deceive in two ways, and each touches the object, which then keeps it: a counted
 *    edge leaves its holder (pobj_edge_leaves), or a detached thread drops a reference while the
 *    collector is reading counts (pobj_release).
 * 4. An upgrade of a target asks a weakref to its face whether it is garbage.
 * 5. tp_clear only marks a target. At "stop", cycles.c frees the marked ones in order.
 *
 * Leaving an edge out is always safe, since its target then has an owner that is not explained.
 *
 * Only the collecting thread changes the snapshot. Others read it under complete_lock. */
#include "mirror.h"

typedef struct {
    PyObject_HEAD
    pobj_object *native; /* held; NULL once the mirror has let go */
    PyObject *weakref;   /* to this proxy, if the object had weak references */
} Proxy;

_Static_assert(offsetof(Proxy, native) == offsetof(pobj_wrapper, native), "a face is either");

static snapshot current;
static struct {
    uint32_t *targets;
    size_t count, capacity;
} proxied;
static bool young_only, out_of_memory, needs_weakrefs; /* of the walk under way */

static _Atomic unsigned changes; /* odd while POBJ_PROXIED and its reference may disagree */
static pobj_lock complete_lock;
static bool complete; /* under complete_lock: other threads may read `current` */

static _Atomic bool has_forked;

static PyTypeObject Proxy_Type;

static bool is_proxy(PyObject *face) { return Py_IS_TYPE(face, &Proxy_Type); }

/* ---- What the collector sees. It has the GIL, or has stopped the world. ---- */

/* Neither half of the test is enough. An earlier collection may have left the index, and a holder
 * may have died since the walk and left its address to an object that has no index yet. */
static uint32_t own_run(pobj_object *object)
{
    uint32_t index = object->mirror_index;
    return index < current.run_count && current.runs[index].object == object ? index : NO_RUN;
}

static target *target_of(pobj_object *object)
{
    POBJ_ASSERT(POBJ_PEEK(object->flags) & POBJ_MIRRORED);
    POBJ_ASSERT(object->mirror_index < current.target_count);
    return &current.targets[object->mirror_index];
}

static bool is_explained(pobj_object *object, const target *item)
{
    if (!atomic_load(&pobj_sealed))
        atomic_store(&pobj_sealed, true);
    /* The count first: a release touches before it counts. The one more is the wrapper's, or ours.
     */
    uint64_t word = atomic_load(&object->word);
    if (POBJ_STRONG(word) != (uint64_t)item->edges_in + 1 ||
        (atomic_load(&object->flags) & POBJ_TOUCHED))
        return false;
    /* Without a weakref, an upgrade could not learn the verdict. */
    return POBJ_WEAK(word) == 1 ||
           (is_proxy(item->face) ? ((Proxy *)item->face)->weakref : atomic_load(&object->weakref));
}

int mirror_traverse(PyObject *face, visitproc visit, void *arg)
{
    if (!complete || !native_of(face))
        return 0;
    pobj_object *object = native_of(face);
    uint32_t index;
    if (atomic_load(&object->flags) & POBJ_MIRRORED) {
        const target *item = target_of(object);
        POBJ_ASSERT(native_of(item->face) == object);
        if (item->face != face) /* wrapped since the walk: its proxy goes on standing for it */
            return 0;
        if (is_explained(object, item))
            Py_VISIT(face);
        index = item->run;
    } else {
        index = own_run(object);
    }
    if (index != NO_RUN && current.runs[index].held)
        Py_VISIT(face);
    for (uint32_t i = 0; index != NO_RUN && i < current.runs[index].count; i++)
        Py_VISIT(current.targets[current.edges[current.runs[index].first + i]].face);
    return 0;
}

int mirror_clear(PyObject *face)
{
    pobj_object *object = native_of(face);
    uint32_t flags = object ? atomic_load(&object->flags) : 0;
    if ((flags & POBJ_MIRRORED) && is_proxy(face) == !!(flags & POBJ_PROXIED))
        atomic_fetch_or(&object->flags, POBJ_CLEARED | POBJ_CONDEMNED);
    return 0;
}

static void proxy_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Proxy *)self)->weakref);
    PyObject_ClearWeakRefs(self);
    PyObject_GC_Del(self);
}

static PyTypeObject Proxy_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Proxy",
    .tp_basicsize = sizeof(Proxy),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_MANAGED_WEAKREF |
                Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = mirror_traverse,
    .tp_clear = mirror_clear,
    .tp_dealloc = proxy_dealloc,
};

/* ---- The walk. It holds spin locks, so it makes and drops no Python object. ---- */

#define RESERVE(items, capacity, count)                                                            \
    pobj_reserve((void **)&(items), &(capacity), count, 1, sizeof *(items))

/* Until its proxy is made, a wrapperless target has the object itself in place of a face. */
static void add_target(pobj_object *object, uint32_t flags, bool wrapped)
{
    uint32_t index = (uint32_t)current.target_count++;
    current.targets[index] = (target){wrapped ? atomic_load(&object->wrapper) : object, 0,
                                      wrapped ? own_run(object) : NO_RUN};
    object->mirror_index = index;
    needs_weakrefs |=
        wrapped && POBJ_WEAK(atomic_load(&object->word)) > 1 && !atomic_load(&object->weakref);
    if (!wrapped) {
        proxied.targets[proxied.count++] = index;
        atomic_fetch_add(&changes, 1);
        pobj_retain(object);
    }
    /* A touch from before this moment is about an earlier snapshot. */
    uint32_t added = POBJ_MIRRORED | POBJ_AGED | (wrapped ? 0 : POBJ_PROXIED);
    while (!atomic_compare_exchange_weak(&object->flags, &flags,
                                         (flags & ~(uint32_t)POBJ_TOUCHED) | added)) {
    }
    if (!wrapped)
        atomic_fetch_add(&changes, 1);
}

static void count_edge(pobj_field *edge, const char *Py_UNUSED(label), int64_t Py_UNUSED(index),
                       void *Py_UNUSED(arg))
{
    pobj_object *child = pobj_target(*edge);
    if (!child || pobj_is_weak(*edge) || out_of_memory)
        return;
    uint32_t flags = atomic_load(&child->flags);
    bool known = flags & POBJ_MIRRORED;
    bool wrapped = known ? !(flags & POBJ_PROXIED) : atomic_load(&child->word) & POBJ_WRAPPED;
    /* With no edges and no wrapper, it is in no cycle. */
    if (!known && !wrapped && (!(flags & POBJ_LINKED) || (young_only && (flags & POBJ_AGED))))
        return;
    if (!RESERVE(current.edges, current.edge_capacity, current.edge_count) ||
        !RESERVE(current.targets, current.target_capacity, current.target_count) ||
        (!wrapped && !RESERVE(proxied.targets, proxied.capacity, proxied.count))) {
        out_of_memory = true;
        return;
    }
    if (!known)
        add_target(child, flags, wrapped);
    target *item = target_of(child);
    if (wrapped)
        Py_INCREF(item->face); /* the edge keeps the pin */
    item->edges_in++;
    current.edges[current.edge_count++] = child->mirror_index;
    /* Atomic, for the types that read an edge which never changes without their lock. */
    if (!(edge->private_ & POBJ_COUNTED_EDGE))
        atomic_store_explicit((_Atomic uintptr_t *)&edge->private_,
                              edge->private_ | POBJ_COUNTED_EDGE, memory_order_relaxed);
}

/* Unless we hold the object, only its wrapper's reference keeps destruction from emptying it. */
static bool count_edges(pobj_object *object, bool held)
{
    size_t first = current.edge_count;
    if (!RESERVE(current.runs, current.run_capacity, current.run_count))
        return false;
    pobj_lock_take(&object->lock);
    if (held || ((atomic_load(&object->word) & POBJ_WRAPPED) &&
                 !refcount_is_frozen(atomic_load(&object->wrapper))))
        pobj_visit(object, count_edge, NULL);
    pobj_lock_drop(&object->lock);
    if (current.edge_count > first) {
        uint32_t index = (uint32_t)current.run_count++;
        current.runs[index] =
            (run){object, (uint32_t)first, (uint32_t)(current.edge_count - first),
                  HOLDS_WRAPPERS && !held && refcount_try_incref(atomic_load(&object->wrapper))};
        if (atomic_load(&object->flags) & POBJ_MIRRORED)
            target_of(object)->run = index;
        else
            object->mirror_index = index;
    }
    return !out_of_memory;
}

/* Once two processes share the heap, a frozen wrapper is passed over without even a write to its
 * lock. It may then be dying, but either answer is safe. */
static bool see_root(pobj_object *object)
{
    POBJ_PAUSE("mirror: found an object");
    if (!(atomic_load(&object->word) & POBJ_WRAPPED) ||
        (atomic_load(&object->flags) & POBJ_PROXIED) ||
        (atomic_load(&has_forked) && refcount_is_frozen(atomic_load(&object->wrapper))))
        return true;
    return count_edges(object, false);
}

static bool walk(PyObject *wrappers)
{
    bool ok = wrappers || pobj_registry_walk(young_only, see_root);
    for (Py_ssize_t i = 0; ok && wrappers && i < PyList_GET_SIZE(wrappers); i++) {
        PyObject *item = PyList_GET_ITEM(wrappers, i);
        if (has_native(item) && (atomic_load(&native_of(item)->flags) & POBJ_LINKED))
            ok = see_root(native_of(item));
    }
    for (size_t i = 0; ok && i < proxied.count; i++)
        ok = count_edges((pobj_object *)current.targets[proxied.targets[i]].face, true);
    return ok;
}

/* ---- Beginning and ending ---- */

static void drop_hold(pobj_object *object)
{
    PyObject *wrapper = NULL;
    /* The flag and the reference go together for mirror_free_word. The release runs no other code
     * meanwhile if we hold the wrapper. It can wait for the interpreter, so no lock is held. */
    atomic_fetch_add(&changes, 1);
    atomic_fetch_and(&object->flags, ~(uint32_t)(POBJ_MIRRORED | POBJ_PROXIED | POBJ_CLEARED));
    if (atomic_load(&object->word) & POBJ_WRAPPED) {
        wrapper = Py_NewRef(atomic_load(&object->wrapper));
        POBJ_PAUSE("mirror: letting go");
        pobj_release(object);
    }
    atomic_fetch_add(&changes, 1);
    if (wrapper)
        Py_DECREF(wrapper);
    else
        pobj_release(object);
}

/* Gives each wrapperless target a proxy, or else no face. */
static bool make_proxies(bool ok)
{
    for (size_t i = 0; i < proxied.count; i++) {
        target *item = &current.targets[proxied.targets[i]];
        pobj_object *object = (pobj_object *)item->face;
        Proxy *proxy = ok ? PyObject_GC_New(Proxy, &Proxy_Type) : NULL;
        item->face = (PyObject *)proxy;
        if (!(ok = proxy)) {
            drop_hold(object);
            continue;
        }
        proxy->native = object;
        proxy->weakref = NULL;
        for (uint32_t j = 0; j < item->edges_in; j++)
            Py_INCREF(proxy);
        PyObject_GC_Track(proxy);
        if (POBJ_WEAK(atomic_load(&object->word)) > 1)
            ok = (proxy->weakref = verdict_weakref((PyObject *)proxy));
    }
    return ok;
}

static void make_weakrefs(void)
{
    for (size_t i = 0; i < current.target_count; i++) {
        PyObject *face = current.targets[i].face;
        if (!is_proxy(face) && POBJ_WEAK(atomic_load(&native_of(face)->word)) > 1 &&
            !atomic_load(&native_of(face)->weakref))
            pobj_host_make_weakref(native_of(face));
    }
}

static void set_complete(bool value)
{
    pobj_lock_take(&complete_lock);
    complete = value;
    pobj_lock_drop(&complete_lock);
}

void mirror_begin(bool young, PyObject *wrappers)
{
    POBJ_ASSERT_ATTACHED();
    POBJ_ASSERT(!complete && !current.run_count && !current.target_count);
    young_only = young;
    out_of_memory = needs_weakrefs = false;
    bool ok = walk(wrappers);
    POBJ_PAUSE("mirror: walked");
    if (!make_proxies(ok)) {
        PyErr_Clear(); /* out of memory: native cycles wait for the next collection */
        mirror_end();
        return;
    }
    if (needs_weakrefs)
        make_weakrefs();
    set_complete(true);
}

static void mirror_let_go(const target *item)
{
    PyObject *face = item->face;
    pobj_object *object = native_of(face);
    POBJ_ASSERT(!complete && target_of(object) == item);
    if (is_proxy(face)) {
        ((Proxy *)face)->native = NULL;
        for (uint32_t i = 0; i <= item->edges_in; i++)
            Py_DECREF(face);
        drop_hold(object);
        return;
    }
    /* The verdict outlasts the mirror, for an upgrade that is under way and for revived garbage. */
    if (atomic_load(&object->weakref) && weakref_has_died(object))
        atomic_fetch_or(&object->flags, POBJ_CONDEMNED);
    atomic_fetch_and(&object->flags, ~(uint32_t)(POBJ_MIRRORED | POBJ_CLEARED));
    for (uint32_t i = 0; i < item->edges_in; i++)
        pobj_host_unpin(face);
}

size_t mirror_end(void)
{
    for (size_t i = 0; !REVIVED_GARBAGE_KEEPS_WEAKREFS && i < proxied.count; i++) {
        Proxy *proxy = (Proxy *)current.targets[proxied.targets[i]].face;
        if (proxy && refcount_weakref_is_dead(proxy->weakref))
            atomic_fetch_or(&proxy->native->flags, POBJ_CONDEMNED);
    }
    set_complete(false);
    atomic_store(&pobj_sealed, false);
    size_t garbage = 0;
    for (target *item = current.targets; item < current.targets + current.target_count; item++) {
        if (!item->face)
            continue;
        if (atomic_load(&native_of(item->face)->flags) & POBJ_CLEARED) {
            garbage++;
            continue;
        }
        mirror_let_go(item);
        item->face = NULL;
    }
    for (size_t i = 0; HOLDS_WRAPPERS && i < current.run_count; i++)
        if (current.runs[i].held)
            Py_DECREF(atomic_load(&current.runs[i].object->wrapper));
    current.let_go = mirror_let_go;
    if (garbage)
        free_garbage(&current, garbage);
    free(current.runs);
    free(current.targets);
    free(current.edges);
    free(proxied.targets);
    current = (snapshot){0};
    memset(&proxied, 0, sizeof proxied);
    return garbage;
}

/* ---- What other threads ask ---- */

bool pobj_host_condemned(pobj_object *object)
{
    attachment ticket;
    if (!attach(&ticket)) /* which waits for a collector that is deciding */
        return true;
    bool condemned = false;
    if (atomic_load(&object->flags) & POBJ_PROXIED) {
        pobj_lock_take(&complete_lock);
        if (complete && (atomic_load(&object->flags) & POBJ_PROXIED))
            condemned = refcount_weakref_is_dead(((Proxy *)target_of(object)->face)->weakref);
        pobj_lock_drop(&complete_lock);
    } else {
        condemned = weakref_has_died(object);
    }
    detach(&ticket);
    return condemned;
}

uint64_t mirror_free_word(pobj_object *object)
{
    for (;;) {
        unsigned before = atomic_load(&changes);
        uint64_t word = atomic_load(&object->word) - !!(atomic_load(&object->flags) & POBJ_PROXIED);
        if (before % 2 == 0 && before == atomic_load(&changes))
            return word;
        Py_BEGIN_ALLOW_THREADS
        pobj_thread_yield();
        Py_END_ALLOW_THREADS
    }
}

static void before_fork(void) { atomic_store(&has_forked, true); }

/* A change that another thread had begun never ends. */
static void after_fork_in_child(void) { atomic_fetch_and(&changes, ~1u); }

int mirror_setup(void)
{
    if (pobj_on_fork(before_fork, NULL, after_fork_in_child) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    return PyType_Ready(&Proxy_Type);
}
