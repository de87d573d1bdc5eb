/* One object and its wrapper: the count word, the pin, the first wrap, the deferred release and
 * the weak upgrade (c/core/count.c and weak.c, c/python/upgrade.c and wrapper.c).
 *
 * Three threads each start with a native reference to an object that has no wrapper. Each makes
 * any call that its references allow, attached or not, in any order and any number of times.
 * The collector here is the one that frees a cycle of Python references; see mirror.pml too. */

#include "switches.pmh"

#define WITHOUT_PIN 1              /* G2: 1->2 does not incref the wrapper */
#define WITHOUT_UNPIN 2            /* G8: 2->1 does not decref it */
#define WITHOUT_RELEASE_CAS 3      /* G1: 2->1 does not check that the word is unchanged */
#define WITHOUT_QUEUED_REFERENCE 4 /* G10: a detached 2->1 decrements, and defers only the unpin */
#define WITHOUT_ADOPT_LOCK 5       /* G1: pobj_adopt does not take the lock */
#define WITHOUT_ADOPT_RECHECK 6    /* G1: it does not look at the flag again under the lock */
#define WITHOUT_ONE_STEP 7         /* G1: it sets the flag and adds a reference separately */
#define WITHOUT_POINTER_FIRST 8    /* G1: it sets the flag before it stores the pointer */
#define WITHOUT_LAZY_WEAKREF 9     /* G3: 2->1 does not make the weakref */
#define WITHOUT_WEAK_IN_CAS 10     /* G3: 2->1 misses a weak reference that is added meanwhile */
#define WITHOUT_FIRST_WEAK 11      /* G3: the first weak reference does not pass through 2->1 */
#define WITHOUT_REVIVE 12          /* G10: an upgrade crosses 1->2 like any retain */
#define WITHOUT_WEAKREF_CHECK 13   /* G3: it uses a try-incref, which the collector does not stop */
#define WITHOUT_ZERO_CHECK 14      /* G3: it increments a strong count of zero */
#define WITHOUT_SEIZE_MARK 15      /* G3: a census holds a condemned wrapper without marking it */

mtype = { ABSENT, LIVE, DYING, GONE };

byte strong = 3, weak = 1; /* the count word ... */
bit wrapped;               /* ... and its flag */
bit lock, queued, condemned;
mtype weakref = ABSENT; /* GONE once the interpreter has cleared it */
bit in_queue;

mtype wrapper = ABSENT;
byte refs;    /* the wrapper's reference count */
bit in_cycle; /* one of those is from its own __dict__ */

/* Only for the assertions. */
bit garbage, destroyed, freed;
byte finished;

#define wrapper_only (wrapped && strong == 1)
#define shareable (strong > 0 && !wrapper_only)

/* ---- The count ---- */

inline incref() { assert(G1 && wrapper == LIVE); refs++ }

inline weak_release()
{
    atomic { assert(G10 && !freed && weak > (strong > 0 -> 1 : 0)); weak--; freed = (weak == 0) }
}

inline destroy()
{
    atomic { assert(G10 && !destroyed && strong == 0); destroyed = true; last = false };
    weak_release()
}

/* Py_DECREF, then subtype_dealloc and pobj_disown. */
inline decref()
{
    atomic {
        assert(G1 && wrapper == LIVE);
        refs--;
        last = (refs == 0);
        when(last, assert(G2 && strong == 1); wrapper = DYING)
    };
    if
    :: last ->
        atomic { when(weakref == LIVE, weakref = GONE) };
        atomic { !lock -> lock = true; weakref = ABSENT };
        atomic { assert(G1 && strong == 1); strong--; wrapped = false };
        atomic { lock = false; wrapper = GONE };
        destroy()
    :: else
    fi
}

/* Other threads run while the pin is late. */
inline retain()
{
    atomic { assert(G10 && strong > 0); found = wrapper_only && removed != WITHOUT_PIN; strong++ };
    atomic { when(found, incref()); found = false }
}

inline release(may_be_detached)
{
    do
    :: atomic { !(wrapped && strong == 2) -> assert(G10 && shareable); strong--; last = !strong };
        when(last, destroy());
        break
    :: atomic { /* pobj_defer; drain.pml has the queue itself */
            may_be_detached && wrapped && strong == 2 ->
            when(removed == WITHOUT_QUEUED_REFERENCE, strong--)
        };
        atomic { assert(G5 && !queued); queued = true; in_queue = true };
        break
    :: atomic { wrapped && strong == 2 -> seen_weak = weak };
        atomic {
            when(seen_weak > 1 && weakref == ABSENT && removed != WITHOUT_LAZY_WEAKREF,
                 weakref = LIVE)
        };
        if
        :: atomic {
                (strong == 2 && (weak == seen_weak || removed == WITHOUT_WEAK_IN_CAS)) ||
                    removed == WITHOUT_RELEASE_CAS ->
                strong--;
                seen_weak = 0
            };
            when(removed != WITHOUT_UNPIN, decref());
            break
        :: atomic { strong != 2 || weak != seen_weak -> seen_weak = 0 }
        fi
    od
}

/* ---- The first wrap ---- */

/* The new wrapper's first reference is the pin. */
inline publish() { atomic { assert(G1 && wrapper == ABSENT); wrapper = LIVE; refs = 1 } }

inline adopt()
{
    when(removed != WITHOUT_ADOPT_LOCK, take(lock));
    if
    :: wrapped && removed != WITHOUT_ADOPT_RECHECK /* lost: the spare wrapper is discarded */
    :: else ->
        when(removed != WITHOUT_POINTER_FIRST, publish());
        atomic { wrapped = true; when(removed != WITHOUT_ONE_STEP, strong++) };
        when(removed == WITHOUT_ONE_STEP, strong++);
        when(removed == WITHOUT_POINTER_FIRST, publish())
    fi;
    lock = false
}

/* ---- Weak references ---- */

inline weak_retain()
{
    if
    :: atomic { wrapper_only && weak == 1 && removed != WITHOUT_FIRST_WEAK };
        retain();
        atomic { weak++; native = true } /* for the thread's loop to release */
    :: atomic { !wrapper_only || weak > 1 || removed == WITHOUT_FIRST_WEAK -> weak++ }
    fi
}

/* An upgrade may fail only once the object is on its way out. */
inline refused() { assert(G3 && (garbage || strong == 0 || wrapper == DYING)) }

inline upgrade()
{
    if
    :: atomic { shareable || (strong == 0 && removed == WITHOUT_ZERO_CHECK) -> strong++; got = 1 }
    :: strong == 0 && removed != WITHOUT_ZERO_CHECK
    :: wrapper_only && removed == WITHOUT_REVIVE -> retain(); got = true
    :: wrapper_only && removed != WITHOUT_REVIVE -> /* pobj_host_revive */
        atomic { !lock -> got = (weakref != ABSENT) };
        atomic { /* PyWeakref_GetRef */
            got = got && wrapper == LIVE && (weakref == LIVE || removed == WITHOUT_WEAKREF_CHECK);
            when(got, incref())
        };
        when(got, retain(); decref())
    fi;
    if
    :: atomic { !got -> refused() }
    :: atomic { got && condemned -> refused(); got = false; passing = true }
    :: atomic {
            got && !condemned ->
            assert(G3 && !garbage && !destroyed && wrapper != DYING);
            got = false;
            native = true
        }
    fi
}

/* seize(): how a census takes a reference to whatever it finds in the registry. */
inline seize()
{
    if
    :: atomic { shareable -> strong++; passing = true }
    :: wrapper_only ->
        take(lock);
        atomic { got = wrapped && wrapper == LIVE; when(got, incref()) };
        atomic {
            when(got && weakref == GONE && removed != WITHOUT_SEIZE_MARK, condemned = true);
            lock = false
        };
        when(got, retain(); decref(); atomic { got = false; passing = true })
    fi
}

proctype thread(bit collects, counts)
{
    bit python, native = true, weakly; /* what it holds */
    bit passing;                       /* a strong reference that it may only release */
    bit last, found, got;
    byte seen_weak;
    do
    :: atomic { passing -> passing = false }; release(true)
    :: !passing ->
        if
        :: native && !python -> /* pobj_wrap */
            when(!wrapped, adopt());
            atomic { incref(); python = true }
        :: python && !native -> retain(); native = true /* pobj_unwrap */
        :: atomic { native -> native = false; passing = true }
        :: atomic { python -> python = false }; decref()
        :: (python || native) && !weakly -> weak_retain(); weakly = true
        :: weakly && !python && !native -> upgrade()
        :: atomic { weakly && !python && !native -> weakly = false }; weak_release()
        :: atomic { in_queue -> in_queue = false }; /* pobj_deferred_run */
            atomic { queued = false; passing = true }
        :: atomic { collects && python && !in_cycle -> python = false; in_cycle = true }
        :: atomic { /* the world is stopped */
                collects && in_cycle && refs == 1 ->
                garbage = true;
                when(weakref == LIVE, weakref = GONE)
            };
            if /* stopped again, after the finalizers; then tp_clear */
            :: atomic { refs == 1 -> in_cycle = false }; decref()
            :: refs > 1
            fi
        :: counts && !python && !native && strong > 0 ->
            if
            :: seize()
            :: strong == 0
            fi
        :: !python && !native && !weakly && !in_queue && !(collects && in_cycle) -> break
        fi
    od;
    atomic { finished++; assert(G8 && (finished < 3 || freed)) }
}

init { atomic { read_switch(); run thread(1, 0); run thread(0, 1); run thread(0, 0) } }
