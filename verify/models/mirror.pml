/* The collector's mirror and its touched bit (c/python/mirror.c, c/core/field.c and weak.c).
 *
 * Object 0 has a wrapper and an edge to object 1, which may have an edge back and may get a
 * wrapper. One thread collects. Two others each start with a strong or a weak reference, and move
 * hand over hand: they get another reference by any route, then drop the one they had. They run
 * even while the world is stopped, except for calls that must attach.
 *
 * object.pml covers the pin, so here a wrapper stays until a collection frees it. */

#include "switches.pmh"

#define WITHOUT_COUNT_CHECK 1      /* G6: an unseen owner does not make an object touched */
#define WITHOUT_LOAD_TOUCH 2       /* G6: a field load does not touch */
#define WITHOUT_RETAIN_TOUCH 3     /* G6: nor does any other retain */
#define WITHOUT_REMOVAL_TOUCH 4    /* G6: nor does taking an edge out of a field */
#define WITHOUT_WEAK_TOUCH 5       /* G3: nor does adding a weak reference */
#define WITHOUT_UPGRADE_TOUCH 6    /* G6: nor does an upgrade */
#define WITHOUT_TOUCH_AFTER 7      /* G6: a retain touches before its increment */
#define WITHOUT_PROXY_WEAKREF 8    /* G3: an upgrade does not ask the weakref to the proxy */
#define WITHOUT_CONDEMNED_MARK 9   /* G3: the verdict does not outlast the mirror */
#define WITHOUT_SECOND_QUESTION 10 /* G3: an upgrade asks only before its increment */
#define WITHOUT_TOUCH_RESET 11     /* G6: a late touch carries over into the next collection */

#define NONE 2
#define both(step) step(0); step(1)

mtype = { NOTHING, STRONG, WRAPPER, WEAK };

byte strong[2], weak[2]; /* weak leaves out the object's own */
byte field[2];
bool wrapped[2], lock[2], mirrored[2], touched[2], condemned[2];
byte python[2]; /* the threads' references to the wrapper */

bool complete, stopped;
bool has_weakref[2]; /* to the proxy */
bool garbage[2];     /* the collector's verdict, which also clears that weakref */

/* Only for the assertions: what each thread holds, and whether any has run. */
mtype kind[2];
byte held[2];
bool disturbed;

#define holds(t, o) ((kind[t] == STRONG || kind[t] == WRAPPER) && held[t] == o)
#define is_held(o) (holds(0, o) || holds(1, o))
#define reachable(o) (is_held(o) || (is_held(1 - o) && field[1 - o] == o))

/* Its load and its "or" act as one step, since nothing unflags an object before the verdict.
 * Taking a lock likewise joins the step after it, and dropping one the step before. */
inline touch(o, switch) { touched[o] = touched[o] || (mirrored[o] && removed != switch) }

/* Only object 1 can lack a wrapper, and so reach zero. Its edge goes without a touch. */
inline release(o)
{
    assert(G10 && strong[o] > wrapped[o]);
    strong[o]--;
    when(strong[o] == 0 && field[o] != NONE, strong[field[o]]--; field[o] = NONE)
}

#define mine held[me]
#define strongly (kind[me] == STRONG || kind[me] == WRAPPER)
#define has_child (strongly && !lock[mine] && field[mine] != NONE)

/* pobj_host_condemned, which attaches. */
#define may_ask (!stopped || !mirrored[mine])
#define answer (complete && has_weakref[mine] && garbage[mine] && removed != WITHOUT_PROXY_WEAKREF)

inline gets(new_kind, o) { next_kind = new_kind; next = o }

inline upgrade()
{
    atomic { kind[me] == WEAK && may_ask && !answer && !condemned[mine] }; /* else it fails */
    if
    :: atomic { /* at 1->2 on a wrapper, assume the worst: that pobj_host_revive succeeds */
            strong[mine] > 0 && !(stopped && wrapped[mine] && strong[mine] == 1) -> strong[mine]++
        };
        atomic { touch(mine, WITHOUT_UPGRADE_TOUCH); flagged = mirrored[mine] };
        atomic { !flagged || !stopped -> flagged = flagged && answer };
        atomic {
            if
            :: (flagged || condemned[mine]) && removed != WITHOUT_SECOND_QUESTION ->
                assert(G3 && garbage[mine]);
                release(mine)
            :: else -> assert(G3 && !garbage[mine]); gets(STRONG, mine)
            fi;
            flagged = false
        }
    :: strong[mine] == 0
    fi
}

proctype thread(byte me)
{
    mtype next_kind = NOTHING;
    byte next;
    bit flagged;
    disturbed = true;
end:
    do
    ::  if
        :: atomic { has_child && removed != WITHOUT_TOUCH_AFTER -> /* pobj_field_load */
                lock[mine] = true; gets(STRONG, field[mine]); strong[next]++
            };
            atomic { touch(next, WITHOUT_LOAD_TOUCH); lock[mine] = false };
            if /* pobj_field_store of an edge back, by one of the threads */
            :: atomic { me == 0 && field[next] == NONE -> strong[mine]++ };
                touch(mine, WITHOUT_RETAIN_TOUCH);
                atomic { !lock[next] -> field[next] = mine }
            :: skip
            fi
        :: atomic { kind[me] == WRAPPER && removed != WITHOUT_TOUCH_AFTER -> /* pobj_unwrap */
                gets(STRONG, mine); strong[next]++
            };
            touch(next, WITHOUT_RETAIN_TOUCH)
        :: atomic { kind[me] == WRAPPER && removed == WITHOUT_TOUCH_AFTER ->
                gets(STRONG, mine); touch(next, WITHOUT_RETAIN_TOUCH)
            };
            strong[next]++
        :: atomic { has_child -> /* pobj_field_exchange for NULL */
                lock[mine] = true; gets(STRONG, field[mine]); field[mine] = NONE
            };
            atomic { touch(next, WITHOUT_REMOVAL_TOUCH); lock[mine] = false }
        :: atomic { strongly -> weak[mine]++; gets(WEAK, mine) }; /* pobj_weak_retain */
            touch(mine, WITHOUT_WEAK_TOUCH)
        :: atomic { kind[me] == STRONG && !stopped && !wrapped[mine] && !lock[mine] ->
                wrapped[mine] = true; strong[mine]++; python[mine]++; gets(WRAPPER, mine)
            } /* the first pobj_wrap; safe even without its touch, as the caller owns the object */
        :: atomic { kind[me] == STRONG && !stopped && wrapped[mine] -> /* a later pobj_wrap */
                python[mine]++; gets(WRAPPER, mine)
            }
        :: atomic { has_child && !stopped && wrapped[field[mine]] -> /* peek_field: no touch */
                gets(WRAPPER, field[mine]); python[next]++
            }
        :: upgrade()
        :: kind[me] != NOTHING
        fi;
        atomic {
            !(stopped && kind[me] == WRAPPER) ->
            assert(G6 && (next_kind == NOTHING || !garbage[next]));
            if
            :: kind[me] == STRONG -> release(mine)
            :: kind[me] == WRAPPER -> python[mine]--
            :: kind[me] == WEAK -> weak[mine]--
            fi;
            kind[me] = next_kind;
            mine = next;
            gets(NOTHING, 0)
        }
    od
}

inline enter(o)
{
    atomic {
        mirrored[o] = true;
        when(removed != WITHOUT_TOUCH_RESET, touched[o] = false);
        entered[o] = true
    }
}

/* A proxy survives by a touch that the collector saw, by its wrapper, or by its parent. */
#define is_root(o) (entered[o] && (seen[o] || (linked[o] && python[o] > 0)))
#define survives(o) (is_root(o) || (is_root(1 - o) && child[1 - o] == o))

inline seize_root(o)
{
    atomic { !lock[o] -> seen[o] = wrapped[o] && field[o] != NONE };
    strong[o] = strong[o] + seen[o]
}

inline enter_root(o) { atomic { when(seen[o], enter(o)); seen[o] = false } }

inline follow_edges(o)
{
    if
    :: atomic { entered[o] && !lock[o] -> lock[o] = true; child[o] = field[o] };
        if
        :: atomic { child[o] != NONE && !mirrored[child[o]] -> strong[child[o]]++ };
            atomic { enter(child[o]); lock[o] = false }
        :: atomic { else -> lock[o] = false }
        fi
    :: !entered[o]
    fi
}

inline make_proxy(o)
{
    atomic {
        linked[o] = entered[o] && wrapped[o];
        has_weakref[o] = entered[o] && weak[o] > 0;
        seen[o] = entered[o] && strong[o] != (child[1 - o] == o) + wrapped[o] + 1
    };
    atomic { when(seen[o], touch(o, WITHOUT_COUNT_CHECK)); seen[o] = false }
}

inline judge(o)
{
    garbage[o] = entered[o] && !survives(o);
    assert(G6 && !(garbage[o] && reachable(o)));
    assert(G6 && (garbage[o] || !entered[o] || reachable(o) || disturbed))
}

/* A touch may yet spare the object its proxy_clear; the assertions count it as cleared. */
inline proxy_finalize(o)
{
    condemned[o] = garbage[o] && weak[o] > 0 && removed != WITHOUT_CONDEMNED_MARK
}

inline let_go(o)
{
    if
    :: atomic { entered[o] -> mirrored[o] = 0; touched[o] = 0; entered[o] = 0 };
        atomic { release(o) }
    :: !entered[o]
    fi
}

proctype collector()
{
    bool entered[2], linked[2], seen[2];
    byte child[2] = NONE;
    both(seize_root);
    both(enter_root);
    if
    :: entered[0] -> follow_edges(0); follow_edges(1)
    :: else -> follow_edges(1); follow_edges(0)
    fi;
    both(make_proxy);
    complete = true;

    stopped = true;
    seen[0] = touched[0]; /* proxy_traverse */
    seen[1] = touched[1];
    atomic {
        both(judge);
        seen[0] = false; linked[0] = false; child[0] = NONE;
        seen[1] = false; linked[1] = false; child[1] = NONE;
        stopped = false
    };
    both(proxy_finalize);

    atomic { complete = false; has_weakref[0] = false; has_weakref[1] = false }; /* dismantle */
    both(let_go)
}

inline start(t)
{
    if
    :: held[t] = 0
    :: held[t] = 1
    fi;
    if
    :: kind[t] = STRONG; strong[held[t]]++
    :: kind[t] = WEAK; weak[held[t]]++
    fi;
    run thread(t)
}

init
{
    atomic {
        read_switch();
        wrapped[0] = true; strong[0] = 1;
        field[0] = 1; strong[1] = 1;
        if
        :: field[1] = 0; strong[0]++
        :: field[1] = NONE
        fi;
        if /* from an earlier collection */
        :: skip
        :: touched[0] = true; touched[1] = true
        fi;
        start(0);
        start(1);
        run collector()
    }
}
