/* The collector's mirror (c/python/mirror.c, and c/core/count.c, field.c and weak.c).
 *
 * Object 0 has a wrapper and an edge to object 1, which may have an edge back and may get a
 * wrapper. One thread collects. Two others each start with a strong or a weak reference, and move
 * hand over hand: they get another reference, then drop the one they had. The first takes any
 * route, and the second only loads and upgrades. They run even while the world is stopped, except
 * for calls that must attach.
 *
 * object.pml covers the pin, so here a wrapper stays until a collection frees it. But object 0 may
 * also die once it has been walked, and a new object, which is garbage, then takes its address. */

#include "switches.pmh"

#define WITHOUT_COUNT_CHECK 1     /* G6: a face gives up its pin whatever its count is */
#define WITHOUT_REMOVAL_TOUCH 2   /* G6: a counted edge leaves its holder without a touch */
#define WITHOUT_RELEASE_TOUCH 3   /* G6: a release does not touch while counts are being read */
#define WITHOUT_TOUCH_FIRST 4     /* G6: such a release touches after its decrement */
#define WITHOUT_COUNT_FIRST 5     /* G6: the collector reads the touch before the count */
#define WITHOUT_ASKABLE_CHECK 6   /* G3: an object whose verdict cannot be asked for is condemned */
#define WITHOUT_VERDICT_WEAKREF 7 /* G3: an upgrade does not ask the weakref to the face */
#define WITHOUT_CONDEMNED_MARK 8  /* G3: the verdict does not outlast the mirror */
#define WITHOUT_SECOND_QUESTION 9 /* G3: an upgrade asks only before its increment */
#define WITHOUT_TOUCH_RESET 10    /* G6: a touch carries over into the next collection */
#define WITHOUT_SEAL 11           /* G6: any release touches, so that a look keeps garbage */
#define WITHOUT_FRESH_INDEX 12    /* G6: a new object has the run of what died at its address */

#define NONE 2
#define both(step) step(0); step(1)

mtype = { NOTHING, STRONG, WRAPPER, WEAK };

byte strong[2], weak[2]; /* weak leaves out the object's own */
byte field[2];
bool counted[2]; /* the mark on the edge in field */
bool wrapped[2], lock[2], mirrored[2], touched[2], condemned[2];
bool has_run[2]; /* its mirror_index leads to the run that the walk recorded for its address */
byte python[2]; /* the threads' references to the wrapper */

bool sealed, stopped;
bool has_weakref[2]; /* to the face */
bool garbage[2];     /* the collector's verdict, which also clears that weakref */

/* Only for the assertions: what each thread holds, and whether any has done more than look. */
mtype kind[2];
byte held[2];
bool disturbed;

#define holds(t, o) ((kind[t] == STRONG || kind[t] == WRAPPER) && held[t] == o)
#define is_held(o) (holds(0, o) || holds(1, o))
#define reachable(o) (is_held(o) || (is_held(1 - o) && field[1 - o] == o))

/* Only object 1 can lack a wrapper, and so reach zero. Its edge goes without a touch. */
inline decrement(o)
{
    assert(G10 && strong[o] > wrapped[o]);
    strong[o]--;
    when(strong[o] == 0 && field[o] != NONE, strong[field[o]]--; field[o] = NONE; counted[o] = 0)
}

#define mine held[me]
#define strongly (kind[me] == STRONG || kind[me] == WRAPPER)
#define has_child (strongly && !lock[mine] && field[mine] != NONE)
#define must_touch(o) \
    (mirrored[o] && (sealed || removed == WITHOUT_SEAL) && removed != WITHOUT_RELEASE_TOUCH)

/* pobj_host_condemned, which attaches. */
#define may_ask (!stopped || !mirrored[mine])
#define answer (mirrored[mine] && has_weakref[mine] && garbage[mine] && \
                removed != WITHOUT_VERDICT_WEAKREF)

inline gets(new_kind, o) { next_kind = new_kind; next = o }

/* An object with no edges into it is not mirrored, and object.pml covers its upgrades. */
inline upgrade()
{
    atomic { kind[me] == WEAK && may_ask && !answer && !condemned[mine] }; /* else it fails */
    if
    :: atomic {
            strong[mine] > wrapped[mine] || (strong[mine] > 0 && !stopped && !garbage[mine]) ->
            strong[mine]++
        };
        atomic { may_ask -> flagged = answer };
        atomic {
            if
            :: (flagged || condemned[mine]) && removed != WITHOUT_SECOND_QUESTION ->
                assert(G3 && garbage[mine]);
                decrement(mine)
            :: else -> assert(G3 && !garbage[mine]); gets(STRONG, mine)
            fi;
            flagged = false
        }
    :: strong[mine] == 0 || (strong[mine] == wrapped[mine] && garbage[mine])
    fi
}

proctype thread(byte me)
{
    mtype next_kind = NOTHING;
    byte next;
    bit flagged, late;
end:
    do
    ::  if
        :: atomic { has_child -> /* pobj_field_load */
                gets(STRONG, field[mine]); strong[next]++
            };
            if /* pobj_field_store of an edge back, by one of the threads */
            :: atomic { me == 0 && field[next] == NONE -> strong[mine]++; disturbed = true };
                atomic { !lock[next] -> field[next] = mine }
            :: skip
            fi
        :: atomic { kind[me] == WRAPPER -> gets(STRONG, mine); strong[next]++ } /* pobj_unwrap */
        :: atomic { me == 0 && has_child -> /* pobj_field_exchange for NULL */
                lock[mine] = true; gets(STRONG, field[mine]); field[mine] = NONE; disturbed = true
            };
            atomic {
                when(counted[mine] && mirrored[next] && removed != WITHOUT_REMOVAL_TOUCH,
                     touched[next] = true);
                counted[mine] = false; lock[mine] = false
            }
        :: atomic { me == 0 && strongly -> weak[mine]++; gets(WEAK, mine); disturbed = true }
        :: atomic { me == 0 && kind[me] == STRONG && !stopped && !wrapped[mine] && !lock[mine] ->
                wrapped[mine] = true; strong[mine]++; python[mine]++; gets(WRAPPER, mine);
                disturbed = true
            } /* the first pobj_wrap */
        :: atomic { me == 0 && kind[me] == STRONG && !stopped && wrapped[mine] -> /* a later pobj_wrap */
                python[mine]++; gets(WRAPPER, mine)
            }
        :: atomic { me == 0 && has_child && !stopped && wrapped[field[mine]] -> /* peek_field */
                gets(WRAPPER, field[mine]); python[next]++
            }
        :: upgrade()
        :: kind[me] != NOTHING
        fi;
        if /* pobj_release looks at the flags, touches, and then counts */
        :: atomic { kind[me] == STRONG && must_touch(mine) -> flagged = true };
            atomic { when(removed != WITHOUT_TOUCH_FIRST, touched[mine] = true; flagged = false) }
        :: !(kind[me] == STRONG && must_touch(mine))
        fi;
        atomic {
            /* A detached 2->1 waits in the queue, so only an attached thread drops a pin. */
            !(stopped && (kind[me] == WRAPPER ||
                          (kind[me] == STRONG && wrapped[mine] && strong[mine] == 2))) ->
            assert(G6 && (next_kind == NOTHING || !garbage[next]));
            if
            :: kind[me] == STRONG -> decrement(mine)
            :: kind[me] == WRAPPER -> python[mine]--
            :: kind[me] == WEAK -> weak[mine]--
            fi;
            kind[me] = next_kind;
            when(flagged, flagged = mine; late = true);
            mine = next;
            gets(NOTHING, 0)
        };
        if
        :: atomic { late -> touched[flagged] = true; flagged = false; late = false }
        :: else
        fi
    od
}

/* Any attached thread drops the last reference to object 0, and then calls pobj_allocate. The edge
 * goes without a touch. A weak reference would have kept the address. */
proctype reuse()
{
end:
    atomic {
        has_run[0] && !stopped && !mirrored[0] && !lock[0] && strong[0] == 1 &&
        weak[0] == 0 && python[0] == 0 ->
        when(field[0] != NONE, decrement(1); field[0] = NONE; counted[0] = false);
        has_run[0] = (removed == WITHOUT_FRESH_INDEX);
        disturbed = true
    }
}

/* A face survives by a reference that is not reported, by Python's, or by its holder's face. */
#define is_root(o) (kept[o] || (!proxied[o] && python[o] > 0))
#define survives(o) (is_root(o) || (child[1 - o] == o && (is_root(1 - o) || !has_run[1 - o])))

inline count_edges(o, condition)
{
    if
    :: atomic { condition && !lock[o] -> lock[o] = true; child[o] = field[o] };
        atomic {
            when(child[o] != NONE && !wrapped[child[o]], proxied[child[o]] = true; strong[child[o]]++)
        };
        atomic {
            when(child[o] != NONE,
                 mirrored[child[o]] = true; counted[o] = true; has_run[o] = true;
                 when(removed != WITHOUT_TOUCH_RESET, touched[child[o]] = false));
            lock[o] = false
        }
    :: !(condition)
    fi
}

inline see_root(o) { count_edges(o, wrapped[o] && !proxied[o]) }
inline make_weakref(o) { has_weakref[o] = mirrored[o] && weak[o] > 0 }

/* mirror_traverse. Whatever is no target is kept by its pin, if it has one, or has no face. */
inline read_count(o)
{
    atomic { when(removed == WITHOUT_COUNT_FIRST, kept[o] = mirrored[o] && touched[o]) };
    atomic {
        kept[o] = kept[o] ||
            (mirrored[o] -> (strong[o] != 2 && removed != WITHOUT_COUNT_CHECK) ||
                            (weak[o] > 0 && !has_weakref[o] && removed != WITHOUT_ASKABLE_CHECK)
                          : !wrapped[o] || strong[o] > 1)
    };
    atomic { when(removed != WITHOUT_COUNT_FIRST, kept[o] = kept[o] || (mirrored[o] && touched[o])) }
}

inline judge(o)
{
    garbage[o] = !survives(o);
    assert(G6 && !(garbage[o] && reachable(o)));
    assert(G6 && (garbage[o] || disturbed || !wrapped[o]))
}

inline let_go(o)
{
    atomic {
        condemned[o] = mirrored[o] && has_weakref[o] && garbage[o] &&
                       removed != WITHOUT_CONDEMNED_MARK
    };
    mirrored[o] = false;
    atomic { when(proxied[o], decrement(o)) }
}

proctype collector()
{
    bool proxied[2], kept[2];
    byte child[2] = NONE;
    if
    :: skip; see_root(0); see_root(1)
    :: skip; see_root(1); see_root(0)
    fi;
    count_edges(1, proxied[1]);
    both(make_weakref);

    /* What only looked, and has finished, must not keep garbage. */
    atomic { stopped = true; disturbed = disturbed || kind[0] != NOTHING || kind[1] != NOTHING };
    sealed = true;
    if
    :: skip; read_count(0); read_count(1)
    :: skip; read_count(1); read_count(0)
    fi;
    atomic {
        both(judge);
        kept[0] = false; child[0] = NONE; has_run[0] = false;
        kept[1] = false; child[1] = NONE; has_run[1] = false;
        stopped = false
    };
    sealed = false;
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
        touched[0] = true; touched[1] = true; /* from an earlier collection */
        /* The order changes only how soon the search meets a fault. */
        if
        :: removed >= WITHOUT_TOUCH_RESET -> run collector(); start(0); start(1)
        :: else -> start(0); start(1); run collector()
        fi;
        /* The other faults need no reuse, and are met much sooner without it. */
        when(removed == 0 || removed == WITHOUT_FRESH_INDEX, run reuse())
    }
}
