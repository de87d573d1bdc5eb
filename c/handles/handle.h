/* The native side of a Handle, and the floors of this folder. A file calls only those that are
 * listed before it. Python's side is reached through `helpers`, and c/python calls in through the
 * hooks that handles_setup() sets. Everything here needs an attached thread.
 *
 * A handle is born with its wrapper. Whoever has a use of a handle also holds its wrapper. */
#ifndef POBJ_HANDLE_H
#define POBJ_HANDLE_H

#include "../python/runtime.h"

/* The state is these bits, and above them the number of uses: one for being open, and one for each
 * borrow, view and declared call. */
enum {
    HANDLE_CLAIMED = 1 << 0,  /* a thread is giving it its pointer, or has */
    HANDLE_READY = 1 << 1,    /* it has its pointer */
    HANDLE_CLOSED = 1 << 2,   /* no new use may begin */
    HANDLE_DUE = 1 << 3,      /* one thread has taken on its free, or has left it to another */
    HANDLE_FREED = 1 << 4,    /* that is done */
    HANDLE_ASKED = 1 << 5,    /* an owner has called its close method */
    HANDLE_HELD_OFF = 1 << 6, /* it is counted in handles_held_off */
    HANDLE_WAS_IDLE = 1 << 7, /* the handles that waited for that have been told */
    HANDLE_CONSUMED = 1 << 8, /* a call has closed it in order to consume it */
    HANDLE_USE = 1 << 9,
};

/* The items of a class's __handle__ tuple: see _handles/_handle.py. */
enum {
    KIND_FAMILY,
    KIND_FREE,
    KIND_RETAIN,
    KIND_THREADS,
    KIND_FREE_IS_DECLARED, /* so it takes the handle, and not the pointer */
    KIND_FREE_IS_FOREIGN,  /* so it runs no Python code but callbacks */
    KIND_VOID_POINTER,     /* ctypes.c_void_p if free or retain may need it, else None */
    KIND_SIZE
};

enum { THREADS_EXCLUSIVE, THREADS_SHARED, THREADS_CREATOR };

typedef struct handle {
    union {
        pobj_object head;
        pobj_held held;
    };
    pobj_field owner;
    pobj_field kept; /* a RefSet of what the library goes on using: see _handles/_kept.py */
    _Atomic uint64_t state;

    /* These do not change once it is ready. */
    uintptr_t address;
    PyObject *pointer, *kind;
    struct handle *top;      /* the last of its chain of owners */
    struct handle *tree;     /* the handle that has its lock, or NULL */
    struct creator *creator; /* the one thread that may call on it, or NULL */
    uint32_t epoch;          /* the fork epoch in which it was made */
    uint8_t form;            /* of the pointer */
    bool is_found;           /* made for a pointer that the library only showed */
    bool is_part;            /* never freed, whatever its class says */

    /* The lock of a tree, if this handle has one: see tree.c. */
    uint8_t rank;
    _Atomic uint64_t lock_word;
    struct handle *joined, *left;
    _Atomic size_t joiners;

    _Atomic uint32_t closed_epoch; /* in which close() closed it, or zero */
    _Atomic uint64_t freed_by;     /* the thread that has begun its free, or zero */
    _Atomic uint64_t ring;         /* see holders.c */
    _Atomic(PyObject *) last_call; /* the name of a declared function, which is never freed */
    _Atomic size_t owned_count;
    struct handle *next_left;     /* while it is due and left to another thread */
    PyObject *cleared;            /* after its drop: the weakrefs whose callbacks are to come */
    struct handle *next_in_table; /* under the shard's lock */
    /* Under its own lock. */
    PyObject *watch; /* a weakref to the wrapper, which the collector clears in garbage */
    struct Borrow *borrows;
    struct handle *first_owned; /* of those that have not been freed */
    /* Under the owner's lock. */
    struct handle *next_sibling, **link_to_self;
} handle;

static inline bool is_handle(PyObject *value)
{
    return is_wrapper(value) && (native_of(value)->type->options & POBJ_HANDLE);
}

static inline handle *as_handle(PyObject *wrapper) { return (handle *)native_of(wrapper); }

static inline PyObject *wrapper_of(handle *self) { return atomic_load(&self->head.wrapper); }

static inline bool is_open(handle *self)
{
    return (atomic_load(&self->state) & (HANDLE_READY | HANDLE_CLOSED)) == HANDLE_READY;
}

/* Closed and without a use, so that only other handles can hold off its free. */
static inline bool is_idle(uint64_t state)
{
    return state < HANDLE_USE && (state & (HANDLE_CLOSED | HANDLE_DUE)) == HANDLE_CLOSED;
}

/* The mirror marks edges under the lock, so that is taken even though this one never changes. */
static inline handle *owner_of(handle *self)
{
    if (self->top == self)
        return NULL;
    pobj_lock_take(&self->head.lock);
    handle *owner = (handle *)pobj_target(self->owner);
    pobj_lock_drop(&self->head.lock);
    return owner;
}

static inline PyObject *kind_item(PyObject *kind, int index)
{
    return PyTuple_GET_ITEM(kind, index);
}

static inline bool has_free(handle *self)
{
    return !self->is_part && kind_item(self->kind, KIND_FREE) != Py_None;
}

/* Its memory belongs to an owner, and so outlives the handle. */
static inline bool is_inside_owner(handle *self)
{
    return self->is_found && !has_free(self) && self->top != self;
}

/* The nearest handle that frees memory, from this one up through its owners; or else the last. */
static inline handle *nearest_with_free(handle *self)
{
    while (!has_free(self) && self->top != self)
        self = owner_of(self);
    return self;
}

/* A shared handle takes no lock, but it has the one of its parts. */
static inline handle *lock_of(handle *self) { return self->tree ? self->tree : self; }

static inline bool is_counted(PyObject *kind) { return kind_item(kind, KIND_RETAIN) != Py_None; }

static inline bool is_inherited(handle *self)
{
    return self->epoch != atomic_load(&pobj_fork_epoch);
}

/* ==== Floor 1: system.c, threads.c, wrappers.c, clearing.c ==== */

/* ---- system.c ---- */

/* Keeps the shared library that contains this address loaded until the process ends. */
void keep_library_loaded(uintptr_t address);
/* Saves how the system delivers a signal, or puts that back. */
void save_signal_action(int number);
void restore_signal_action(int number);

/* ---- threads.c ---- */

/* A declared call or a free that a thread is inside. It lives on that thread's stack. */
typedef struct frame {
    struct frame *outer;
    PyObject *error; /* from the first callback that raised */
    handle **used;   /* the handles of which it has a use */
    size_t used_count;
    handle *tree; /* of which a free has a hold */
} frame;

typedef struct {
    uint64_t id; /* which no other thread ever has */
    frame *top;
    struct creator *creator;
    bool is_main; /* it runs Python's signal handlers */
    unsigned shelters;
    unsigned unlisted; /* the closes and results that have uses which no frame lists */
} thread;

thread *this_thread(void);
/* Makes an exception the frame's own and takes it over, if it is the first, or the first interrupt.
 */
bool fail_frame(frame *inside, PyObject *error);
/* Whether another thread will never run again, because of a fork or the interpreter's exit. */
bool thread_is_lost(uint64_t id);
int threads_setup(void);

/* ---- wrappers.c ---- */

/* What _handles/_handle.py installs. */
typedef struct {
    PyObject *tied_int, *new_kept, *untangle, *in_order, *with_length;
} python_helpers;

extern python_helpers helpers;

/* Owned references. */
typedef struct {
    PyObject **items;
    size_t count, capacity;
    bool out_of_memory; /* so some are missing */
} wrapper_list;

/* A new reference to the wrapper, even of garbage; NULL if there is none or it is being freed. The
 * caller keeps the object's memory valid. */
PyObject *hold(pobj_object *object);
/* Adds what hold() gives. Safe under another object's lock. */
bool list_hold(wrapper_list *list, pobj_object *object);
/* The same, for an object that a strong edge or reference keeps. It takes no lock. */
bool list_add(wrapper_list *list, PyObject *wrapper);
/* A Python list, or NULL with an exception. */
PyObject *list_copy(const wrapper_list *list);
/* These two can run any code. The second copies and then drops. */
void list_drop(wrapper_list *list);
PyObject *list_export(wrapper_list *list);
/* Clears the weakrefs to a wrapper that has no reference, and runs no code. Gives a list of those,
 * but for the one at the address `except`, or NULL. */
PyObject *clear_weakrefs(PyObject *wrapper, const void *except);
/* Takes over such a list, and calls the callbacks. */
void run_weakref_callbacks(PyObject *cleared);
int wrappers_setup(void);

/* ---- clearing.c ---- */

/* Clears what is still garbage in a list that only the caller knows, and takes the list over. */
void clear_garbage(PyObject *objects);
int clearing_setup(void);

/* ==== Floor 2: forms.c, shelter.c, tree.c, table.c, holders.c ==== */

/* ---- forms.c ---- */

extern PyTypeObject Tether_Type;
/* The pointer, or a copy if its form can be changed in place. */
PyObject *private_copy(PyObject *pointer, int form);
/* The handle's pointer, for a caller that has a use. */
PyObject *lent_pointer(handle *self);
/* The handle's pointer as an object that keeps the handle alive. */
PyObject *tied_pointer(handle *self);
/* Calls KIND_FREE or KIND_RETAIN with the whole of the pointer. */
PyObject *call_with_pointer(PyObject *kind, int which, PyObject *pointer);
int forms_setup(void);

/* ---- shelter.c ---- */

/* From here to shelter_end(), no exception is pending, the recursion limit leaves room, and signals
 * that have come are dealt with. Returns the exception that was pending. */
PyObject *shelter_begin(thread *me);
/* In a shelter and before Python code: also holds back the signals that come until its end. */
void shelter_from_signals(void);
void shelter_end(thread *me, PyObject *pending);
/* Takes over a KeyboardInterrupt or the like, and has it raised once the shelter has ended. False
 * if it is an ordinary error or this is not the main thread. */
bool postpone_interrupt(PyObject *error);
/* -1 with such an exception, if there is one and no shelter. */
int raise_postponed(thread *me);
int shelter_setup(void);

/* ---- tree.c. Each takes any handle that has a lock, and follows joins by itself. ---- */

handle *tree_root(handle *tree);
/* Whether it has ever been locked, or will be. */
bool tree_is_used(handle *tree);
void tree_mark_used(handle *tree, bool is_unpublished);
/* 1 once locked. 0 if the root has been joined to another since. -1 with an exception. */
int tree_lock(handle *root, thread *me, const char *caller);
/* The same for one tree alone. 0, or -1 with an exception. */
int tree_lock_root_of(handle *tree, thread *me, const char *caller);
/* Takes a hold for a due handle's free, without waiting. False if it has left that to the holder.
 */
bool tree_ask_to_free(handle *due, thread *me, bool even_if_mine);
/* Gives up one hold, and returns NULL. But if it is the last and frees have been left, it keeps the
 * hold and returns those, each with a reference to its wrapper. */
handle *tree_unlock(handle *tree, thread *me);
/* For the holder: the frees that have been left so far. */
handle *tree_take_left(handle *tree);
/* Gives two trees one lock from now on. The caller holds both, and goes on doing so. */
void tree_join(handle *one, handle *other);
/* The same for a handle that no other thread can reach yet, and a tree that the caller need not
 * hold. */
void tree_join_at_birth(handle *newborn, handle *tree);
/* For a handle's destruction. */
void tree_leave(handle *tree);
/* What a close() or a consuming call found in its way when it last looked. */
typedef struct {
    uint64_t thread; /* with a borrow or in a free, or zero if that is not known */
    handle *ending;  /* if other threads have uses of it, or of what it owns */
    double first_look, last_look;
} obstacle;

/* Call just before each look. */
void begin_look(obstacle *found);
/* One nap of a wait for another thread. -1 with an exception. */
int wait_for_thread(const obstacle *found, thread *me, const char *caller);
int tree_setup(void);

/* ---- table.c ---- */

/* The thread of the collection that is under way, or zero. */
extern _Atomic uint64_t collecting_thread;
/* For that thread: the handles that it has found to be garbage, less those that it has freed. */
extern ptrdiff_t unfreed_garbage;

/* A new reference to the wrapper, or NULL. A handle whose free is running counts if any_freeing is
 * set, or if it runs on this thread. */
PyObject *table_find(PyObject *family, uintptr_t address, bool any_freeing);
/* Enters a handle that has its address and kind. `is_new` says that the caller knows the pointer to
 * be a new one. 0 if an open handle has the address, and *rival is then a new reference to its
 * wrapper. 1 if it did, and *rival is then NULL, or such a reference to a closed handle through
 * which a call may still reach the same object. -1 with an exception. */
int table_enter(handle *self, bool is_new, PyObject **rival);
/* It may have been removed already. */
void table_remove(handle *self);
/* Adds every ready handle that passes the test, which runs under the handle's lock. */
void table_select(bool (*test)(handle *), wrapper_list *list);

/* ---- holders.c ---- */

/* How many closed handles may be waiting for a holder. */
extern _Atomic size_t handles_held_off;

/* Adds up to `most` of the handles whose free must come before this one's because they hold it.
 * True if there is also one that is being dropped, and so cannot be added. */
bool find_holders(handle *self, size_t most, bool within_ring, wrapper_list *list);
/* Adds up to `most` of those that it owns and that have not been freed. */
void find_owned(handle *self, size_t most, wrapper_list *list);
/* Whether it has a holder that is being dropped, or that is neither `top` nor owned by it. Sets
 * *may_pass if that holder is being dropped or freed. */
bool is_held_from_outside(handle *self, handle *top, bool *may_pass);
/* Adds the waiting handles that a handle or a container holds. */
void find_waiting(pobj_object *holder, wrapper_list *list);
/* For an idle handle: whether another must be freed first. *may_be_ring says whether that one could
 * in turn be waiting for it. */
bool is_held_off(handle *self, bool *may_be_ring);
extern PyMethodDef holder_functions[];

/* ==== Floor 3: free.c ==== */

/* A thread that made handles with threads="creator". */
typedef struct creator {
    _Atomic size_t references;
    pobj_lock lock;
    _Atomic bool ended;
    _Atomic(handle *) left; /* written under the lock: frees that other threads have left to it */
} creator;

static inline bool is_on_its_thread(handle *self, thread *me)
{
    return !self->creator || self->creator == me->creator;
}

/* How a free comes about. NULL stands for a drop, a collection or the end of a use. */
typedef struct {
    PyObject *errors; /* NULL, or a list of what the frees have raised */
} closing;

/* Adds a use, unless the handle is not open. */
bool begin_use(handle *self);
/* Adds a use to a closed handle whose free is being held off, so that a call can let it go. */
bool begin_late_use(handle *self);
/* Whether that was the last use. The caller must then call settle(). */
static inline bool give_up_use(handle *self)
{
    POBJ_ASSERT(POBJ_PEEK(self->state) >= HANDLE_USE);
    return atomic_fetch_sub(&self->state, HANDLE_USE) < 2 * HANDLE_USE;
}
/* The two in one. May run `free`, and those that have waited for it. */
void end_use(handle *self, closing *how);
/* Frees the handle if nothing holds that off any more. */
void settle(handle *self, closing *how);
/* Closes and frees a handle whose wrapper has no reference and is untracked. The wrapper lives
 * again from then on, and the caller has a reference to it. */
void free_dropped(handle *self);
/* The pointer of a due handle is gone, with no call of `free`. */
void settle_consumed(handle *self);
/* Takes over an exception: for `how`, or else for the unraisable hook. */
void report_error(closing *how, PyObject *error, PyObject *culprit);
/* Frees a pointer that no handle has. */
void free_loose(PyObject *kind, PyObject *pointer);
/* Runs a list of frees that were left. `locked` says that this thread has their tree's lock. */
void run_left(handle *first, bool locked, closing *how);
/* Gives up one hold of a lock, after running the frees that have been left to it. */
void unlock_tree(handle *tree, thread *me, closing *how);
/* For pobj_watcher. */
void settle_released(pobj_object *object);

/* ==== Floor 4: close.c ==== */

/* Whether this call closed it, and so has the use that stood for its being open. */
bool mark_closed(handle *self, bool explicitly);
/* Closes it and all that it owns, calling no method. */
void close_quietly(handle *self, closing *how);
/* Calls the close methods of what it owns, where those do more than the plain one. */
void call_close_methods(handle *self, closing *how);
/* That, and then closes all the rest that it owns. */
void close_owned(handle *self, closing *how);
/* 0, or -1 with what the frees raised. */
int raise_errors(closing *how);
/* Sets ValueError for a handle that is closed or not ready. `role` begins the message. */
POBJ_COLD PyObject *refuse_use(handle *self, const char *role);
int close_setup(PyTypeObject *base);

/* ==== Floor 5: creator.c ==== */

/* A new reference to this thread's record. NULL with an exception. */
creator *creator_new_reference(thread *me);
void creator_release(creator *record);
/* Runs the frees that have been left to this thread, unless it is inside a call. */
void creator_catch_up(thread *me);
/* -1 with the RuntimeError for a call on another thread. `role` begins the message. */
POBJ_COLD int refuse_thread(handle *self, const char *role);

/* ==== Floor 6: borrow.c, take.c ==== */

/* ---- borrow.c ---- */

typedef struct {
    size_t views, own, lost, others;
    uint64_t other_thread; /* of one of the others, or zero if that is not known */
} use_tally;

extern PyTypeObject Borrow_Type, View_Type;
extern PyMethodDef borrow_functions[];
PyObject *borrow_new(PyObject *wrapper, bool locks);
/* Ends every use that a Borrow or a View has. */
void borrow_end_all(PyObject *borrow);
/* Adds up the uses of one handle, but for the one of being open. */
void tally_uses(handle *self, thread *me, use_tally *tally);

/* ---- take.c ---- */

enum {
    TAKE_DECLARED = 1, /* in a declared call, which keeps the owner from being freed */
    TAKE_NEW = 2,      /* the caller owns the pointer, or one count of it, and gives that up */
    TAKE_PART = 4,
    TAKE_FOUND = 8,
    TAKE_A_USE = 16, /* for the caller, which goes on reading the pointer */
};

/* What became of a pointer. It begins as zeros. */
typedef struct {
    bool is_created;
    /* New references, if a declared call has failed to give it a handle and so must free it. */
    PyObject *loose, *kind;
} taking;

extern pobj_type handle_type;
/* Hooks for garbage.c: what each watch calls back, and the tp_dealloc of each class of handles. */
extern PyObject *watch_callback;
extern destructor dealloc_of_handles;
void prepare_class(PyTypeObject *cls);
POBJ_COLD int refuse_second_pointer(handle *self);
/* A new reference to the class's __handle__. NULL with an exception. */
PyObject *kind_of(PyTypeObject *cls);
/* Gives a blank handle its pointer. 0, or -1 with an exception. */
int take_pointer(PyObject *wrapper, PyObject *pointer, PyObject *owner, int options,
                 taking *outcome);
/* Finds the handle of a pointer, or creates it. None for NULL. */
PyObject *find_or_create(PyTypeObject *cls, PyObject *pointer, PyObject *owner, int options,
                         taking *outcome);
/* Gives a handle a watch in place of one that has been cleared. 0, or -1 with an exception. */
int renew_watch(handle *self);
int take_setup(void);

/* ==== Floor 7: waiting.c, garbage.c ==== */

/* ---- waiting.c ---- */

/* Handle.close. 0, or -1 with an exception. */
int close_explicitly(handle *self, bool wait);

typedef struct {
    obstacle found;
    unsigned tries;        /* for which no thread was to blame */
    unsigned holder_tries; /* for a holder that was on its way out */
} retry;

/* In a call that has one use of the handle. 1 once all that it owns is freed and it has no other
 * use. 0 if the call must let go of everything, wait and try again. -1 with an exception. */
int prepare_to_consume(handle *self, thread *me, bool locked, const char *caller, retry *again);
/* Closes a prepared handle, unless another use has begun. If this fails the call tries again. */
bool begin_consuming(handle *self, thread *me);
/* Before the call ends its use. If the pointer is not gone, it will be freed as usual. */
void end_consuming(handle *self, bool is_gone);

/* ---- garbage.c ---- */

extern PyMethodDef garbage_functions[];
int garbage_setup(void);

/* ==== Floor 8: declared.c, results.c, call.c, callback.c. See declared.h. ==== */

/* ==== Floor 9: methods.c ==== */

int handles_setup(void);
/* Adds this folder's types and functions to the extension module. */
int handles_export(PyObject *module);

#endif
