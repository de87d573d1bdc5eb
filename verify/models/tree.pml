/* The lock of a tree of owners, and the frees that are left to it (c/handles/tree.c, free.c, call.c
 * and waiting.c).
 *
 * A parent owns a child. Three threads each do one thing to either: a declared call, whose callback
 * may call, drop or close; a drop; a close; a borrow; or a call that consumes the child. The tree
 * may never have been locked before, and a free's callback may then be the first to lock it.
 * At the end, whatever is closed must have been freed. */

#include "switches.pmh"

#define WITHOUT_LOCK_FOR_FREES 1  /* G14: a free that a drop causes takes no lock */
#define WITHOUT_LEFT_FLAG 2       /* G13: the last hold ends without a look at the frees left to it */
#define WITHOUT_LEFT_CAS 3        /* G13: a free is left without a check that the lock is still held */
#define WITHOUT_DEFERRAL 4        /* G14: a drop in a callback frees at once, under its own lock */
#define WITHOUT_REENTRY 5         /* deadlock: a callback waits for the lock of its own call */
#define WITHOUT_USE 6             /* G14: a call has only the lock, so its callback's close frees */
#define WITHOUT_CASUAL_WAIT 7     /* G14: the first locker does not wait for the casual frees */
#define WITHOUT_CONSUME_CAS 8     /* G14: a borrow can begin after consumption has counted the uses */
#define WITHOUT_CONSUME_RETRY 9   /* deadlock: consumption keeps the lock while it awaits a borrow */
#define WITHOUT_CLAIM 10          /* G13: two threads can both take on one free */
#define WITHOUT_KEPT_HOLD 11      /* G14: a casual free lets go of its hold in order to make a call */

#define PARENT 0
#define CHILD 1
#define NOBODY 9
#define CASUAL 8

bit G13 = 1, G14 = 1;

byte holder = NOBODY, holds;
bool used, left[2];
byte uses[2] = 1;
bool closed[2], due[2], freed[2];
byte calling = NOBODY, freeing; /* who is in the library with a call, and how many with a free */
byte running = 3;

#define has_left (left[PARENT] || left[CHILD])
#define may_free(h) (closed[h] && !uses[h] && !due[h] && (h == CHILD || freed[CHILD]))

inline claim(h)
{
    atomic { mine = may_free(h); when(mine && removed != WITHOUT_CLAIM, due[h] = true) }
    when(mine && removed == WITHOUT_CLAIM, due[h] = true)
}

/* Only a close() that a callback makes may free inside a call, and only casual frees may overlap. */
inline run_free(h, asked)
{
    atomic {
        assert(G13 && !freed[h] && (h == CHILD || freed[CHILD]));
        assert(G14 && (calling == NOBODY || (calling == _pid && asked)));
        assert(G14 && (!freeing || holder == CASUAL));
        freeing++
    }
    if
    :: skip
    :: atomic { holder == CASUAL -> used = true } /* its callback makes the tree's first call */
       when(removed == WITHOUT_KEPT_HOLD, atomic { holds--; when(!holds, holder = NOBODY) });
       atomic { holds == (removed != WITHOUT_KEPT_HOLD) -> holder = _pid; holds = 1 }
    fi;
    atomic { freeing--; freed[h] = true }
}

inline unlock()
{
    do
    :: atomic {
           holds > 1 || !has_left || removed == WITHOUT_LEFT_FLAG ->
           holds--; when(!holds, holder = NOBODY)
       }
       break
    :: atomic {
           holds == 1 && has_left && removed != WITHOUT_LEFT_FLAG ->
           holder = _pid; next = left[CHILD]; left[next] = false
       }
       run_free(next, false);
       claim(PARENT);
       when(mine, left[PARENT] = true)
    od
}

inline settle_one(h, asked)
{
    claim(h);
    if
    :: mine && removed == WITHOUT_LOCK_FOR_FREES && !asked -> run_free(h, asked)
    :: mine && (removed != WITHOUT_LOCK_FOR_FREES || asked) ->
        atomic {
            if
            :: !holds -> holder = (used -> _pid : CASUAL); holds = 1
            :: holds && (!used || (holder == _pid && (asked || removed == WITHOUT_DEFERRAL))) ->
                holds++
            :: else -> mine = false; when(removed != WITHOUT_LEFT_CAS, left[h] = true)
            fi
        }
        if
        :: mine -> run_free(h, asked); unlock()
        :: else -> when(removed == WITHOUT_LEFT_CAS, left[h] = true)
        fi
    :: else
    fi
}

inline end_use(h, asked)
{
    uses[h]--;
    when(h == CHILD, settle_one(CHILD, asked));
    settle_one(PARENT, asked)
}

inline begin_use(h) { atomic { ok = !closed[h]; when(ok, uses[h]++) } }

inline lock()
{
    used = true;
    atomic {
        !holds || (holder == _pid && removed != WITHOUT_REENTRY) ||
            (holder == CASUAL && removed == WITHOUT_CASUAL_WAIT) ->
        holder = _pid; holds++
    }
}

inline mark(h) { atomic { marked[h] = !closed[h]; closed[h] = true } }

inline shut(h, asked)
{
    marked[PARENT] = false;
    when(h == PARENT, mark(PARENT));
    mark(CHILD);
    when(marked[CHILD], end_use(CHILD, asked));
    when(marked[PARENT], end_use(PARENT, asked))
}

inline enter_library(h)
{
    atomic {
        assert(G14 && !freed[h] && !freeing && (calling == NOBODY || calling == _pid));
        calling = _pid
    }
}

inline call(h)
{
    lock();
    begin_use(h);
    if
    :: ok ->
        when(removed == WITHOUT_USE, uses[h]--);
        enter_library(h);
        if
        :: skip
        :: lock(); unlock()
        :: shut(CHILD, false)
        :: lock(); shut(PARENT, true); unlock()
        fi;
        atomic { assert(G14 && !freed[h]); calling = NOBODY; when(removed == WITHOUT_USE, uses[h]++) }
        end_use(h, false)
    :: else
    fi;
    unlock()
}

inline consume()
{
    do
    :: lock();
       begin_use(CHILD);
       when(!ok, unlock(); break);
       when(removed == WITHOUT_CONSUME_RETRY, uses[CHILD] == 2);
       atomic { ok = uses[CHILD] == 2; when(ok && removed != WITHOUT_CONSUME_CAS, mark(CHILD)) }
       when(ok && removed == WITHOUT_CONSUME_CAS, mark(CHILD));
       if
       :: ok && marked[CHILD] ->
           uses[CHILD]--;
           enter_library(CHILD);
           atomic { freed[CHILD] = true; due[CHILD] = true; calling = NOBODY }
           end_use(CHILD, false); unlock(); break
       :: else -> end_use(CHILD, false); unlock(); (uses[CHILD] <= 1)
       fi
    od
}

proctype Thread()
{
    bool ok, mine, marked[2];
    bit next, target;
    if :: target = PARENT :: target = CHILD fi;
    if
    :: call(target)
    :: target == CHILD -> shut(CHILD, false)
    :: atomic { ok = used }
       if :: ok -> lock(); shut(target, true); unlock() :: else -> shut(target, true) fi
    :: begin_use(target);
       if
       :: ok ->
           if :: skip :: lock(); unlock() fi;
           assert(G14 && !freed[target]);
           end_use(target, false)
       :: else
       fi
    :: target == CHILD -> consume()
    fi;
    running--
}

init
{
    atomic {
        read_switch();
        if :: used = true :: skip fi;
        run Thread(); run Thread(); run Thread()
    }
    !running;
    assert(G13 && closed[CHILD] == freed[CHILD] && closed[PARENT] == freed[PARENT] && !holds)
}
