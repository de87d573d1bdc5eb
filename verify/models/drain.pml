/* The deferred queue, its drain thread and the exit gate (c/core/deferred.c, c/python/drain.c and
 * gate.c).
 *
 * Two detached threads each make a 2->1 release, the first under a native mutex; the second then
 * does it again with the same object. Drain threads come and go as they are started. The main
 * thread stops the world, takes the mutex, drains, and then either exits or blocks for ever. */

#include "switches.pmh"

#define WITHOUT_DEFERRAL 1       /* deadlock: a detached 2->1 attaches */
#define WITHOUT_PUSH_CAS 2       /* G10: a push stores the new top without comparing */
#define WITHOUT_PUSH_FIRST 3     /* G8: pobj_defer wakes the drain thread before it pushes */
#define WITHOUT_SECOND_LOOK 4    /* G8: the drain thread resigns without a last look */
#define WITHOUT_UNFLAG_FIRST 5   /* G5: POBJ_QUEUED is cleared after the release */
#define WITHOUT_GATE 6           /* G9: attach() asks only whether the interpreter is finalizing */
#define WITHOUT_COUNT_FIRST 7    /* G9: attach() does not look again after counting itself */
#define WITHOUT_WAIT_AT_GATE 8   /* G9: the exit does not wait for the threads inside */

#define NONE 2

byte next[2], incoming = NONE, first = NONE, last, entered, left;
bool queued[2], queue_lock;
bool running, closed, finalizing, stopped, mutex;
byte inside, drain_threads;
bool owed[2]; /* a release that has been asked for and not made */

inline attach()
{
    attached = !closed || removed == WITHOUT_GATE;
    if
    :: attached ->
        inside++;
        when(closed && removed != WITHOUT_GATE && removed != WITHOUT_COUNT_FIRST, attached = false);
        when(attached && finalizing && removed != WITHOUT_COUNT_FIRST, attached = false);
        if
        :: attached -> atomic { !stopped -> assert(G9 && !finalizing) } /* PyGILState_Ensure */
        :: else -> inside--
        fi
    :: else
    fi
}

inline detach() { atomic { assert(G9 && !finalizing); inside--; attached = false } }

inline wake()
{
    if
    :: !running ->
        if
        :: !closed ->
            atomic { /* at most one thread that has resigned is still about */
                when(!running, running = true; drain_threads < 2; drain_threads++; run drain())
            }
        :: else
        fi
    :: else
    fi
}

inline defer(object)
{
    atomic { assert(G5 && !queued[object]); queued[object] = true };
    when(removed == WITHOUT_PUSH_FIRST, wake());
    do
    :: next[object] = incoming;
        if
        :: atomic { incoming == next[object] || removed == WITHOUT_PUSH_CAS -> incoming = object };
            break
        :: incoming != next[object] && removed != WITHOUT_PUSH_CAS
        fi
    od;
    when(removed != WITHOUT_PUSH_FIRST, wake())
}

inline look() { atomic { !queue_lock -> pending = first != NONE || incoming != NONE } }

/* pobj_deferred_run */
inline run_queue()
{
    take(queue_lock);
    atomic { /* admit_incoming: only the exchange is visible to other threads */
        object = incoming; incoming = NONE; oldest = NONE; newest = object;
        do
        :: object != NONE ->
            older = next[object]; next[object] = oldest; oldest = object; object = older; entered++
        :: else -> break
        od;
        if
        :: newest != NONE && first == NONE -> first = oldest; last = newest
        :: newest != NONE && first != NONE -> next[last] = oldest; last = newest
        :: else
        fi;
        ticket = entered; oldest = 0; older = 0; newest = 0
    };
    do
    :: left < ticket && !closed ->
        atomic { object = first; first = next[object]; left++; queue_lock = false };
        when(removed != WITHOUT_UNFLAG_FIRST, queued[object] = false);
        atomic { assert(G10 && owed[object]); owed[object] = false };
        when(removed == WITHOUT_UNFLAG_FIRST, queued[object] = false);
        take(queue_lock)
    :: else -> break
    od;
    atomic { queue_lock = false; ticket = 0; object = 0 }
}

proctype drain()
{
    byte object, oldest, older, newest, ticket;
    bit pending, attached;
    do
    :: closed -> break
    :: !closed ->
        look();
        when(pending, attach());
        if
        :: attached -> run_queue(); detach()
        :: else -> /* it resigns at once; idle polls before that change nothing */
            running = false;
            look();
            when(!pending || finalizing || removed == WITHOUT_SECOND_LOOK, break);
            atomic { when(running, break); running = true }
        fi
    od;
    drain_threads--
}

proctype releaser(byte own, releases)
{
    bit attached;
    do
    :: releases > 0 ->
        atomic { !owed[own] || closed -> when(owed[own], break); owed[own] = true; releases-- };
        when(own == 0, take(mutex));
        if
        :: removed == WITHOUT_DEFERRAL -> attach(); when(attached, owed[own] = false; detach())
        :: else -> defer(own)
        fi;
        when(own == 0, mutex = false)
    :: else -> break
    od
}

init
{
    byte object, oldest, older, newest, ticket;
    atomic { read_switch(); run releaser(0, 1); run releaser(1, 2) };
    stopped = true; /* G5: an attached thread may wait for the mutex while the world is stopped */
    !mutex;
    stopped = false;
    run_queue();
    if
    :: skip;
        timeout -> assert(G8 && !owed[0] && !owed[1]) /* once no other thread can move */
    :: closed = true;
        inside == 0 || removed == WITHOUT_WAIT_AT_GATE || removed == WITHOUT_GATE;
        finalizing = true
    fi
}
