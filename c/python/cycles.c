/* Freeing garbage in order (G11).
 *
 * The collector has cut the Python references among garbage. Only cycles of native edges remain,
 * so only their edges are cut, and never an owner edge. The cycles are the strongly connected
 * components of the snapshot, found by Tarjan's algorithm. They are cut and let go one at a time,
 * holders first, so a destructor finds whole all that it holds outside its own cycle.
 *
 * Only the collecting thread runs here. Others may still read a member, so edges are cut under its
 * lock. */
#include "mirror.h"

#define PLACED UINT32_MAX

typedef struct {
    uint32_t number;    /* in order of discovery, from 1 */
    uint32_t low;       /* the lowest number that it reaches, or PLACED */
    uint32_t parent;    /* in the search; once placed, its component */
    uint32_t next_edge; /* in the search; afterwards, how many edges into it were cut */
} vertex;

typedef struct {
    const snapshot *graph;
    vertex *vertices; /* one for each target */
    /* The search's stack grows from the front of this array, and the result from the back. */
    uint32_t *order;
    size_t stacked, first_placed;
    uint32_t discovered, component;
} search;

static void discover(search *state, uint32_t index, uint32_t parent)
{
    state->discovered++;
    state->vertices[index] = (vertex){state->discovered, state->discovered, parent, 0};
    state->order[state->stacked++] = index;
}

/* A component is complete only after all that it leads to, so it goes in front of them. */
static void place_component(search *state, uint32_t root)
{
    uint32_t member;
    do {
        member = state->order[--state->stacked];
        state->order[--state->first_placed] = member;
        state->vertices[member] = (vertex){state->vertices[member].number, PLACED, root, 0};
    } while (member != root);
}

static void search_from(search *state, uint32_t start)
{
    const snapshot *graph = state->graph;
    discover(state, start, start);
    for (uint32_t at = start;;) {
        vertex *here = &state->vertices[at];
        uint32_t edges = graph->targets[at].run;
        if (edges != NO_RUN && here->next_edge < graph->runs[edges].count) {
            uint32_t child = graph->edges[graph->runs[edges].first + here->next_edge++];
            if (!graph->targets[child].face)
                continue;
            if (!state->vertices[child].number) {
                discover(state, child, at);
                at = child;
            } else if (state->vertices[child].low < here->low) {
                here->low = state->vertices[child].low;
            }
            continue;
        }
        uint32_t parent = here->parent;
        if (here->low == here->number)
            place_component(state, at);
        else if (here->low < state->vertices[parent].low)
            state->vertices[parent].low = here->low;
        if (at == start)
            return;
        at = parent;
    }
}

/* Under the holder's lock, so the release is left for later. What stays is an empty weak edge,
 * which is also how a set marks a slot that its searches must step over. */
static void cut_edge(pobj_field *edge, const char *Py_UNUSED(label), int64_t Py_UNUSED(index),
                     void *arg)
{
    search *state = arg;
    pobj_object *child = pobj_target(*edge);
    if (!child || (edge->private_ & POBJ_EDGE_KINDS) ||
        !(atomic_load(&child->flags) & POBJ_CLEARED))
        return;
    POBJ_ASSERT(native_of(state->graph->targets[child->mirror_index].face) == child);
    vertex *end = &state->vertices[child->mirror_index];
    if (end->parent == state->component) {
        end->next_edge++;
        *edge = (pobj_field){POBJ_WEAK_EDGE};
    }
}

static void free_component(search *state, const uint32_t *members, size_t size)
{
    const target *targets = state->graph->targets;
    state->component = state->vertices[members[0]].parent;
    for (size_t i = 0; i < size; i++) {
        pobj_object *object = native_of(targets[members[i]].face);
        POBJ_ASSERT(POBJ_PEEK(object->flags) & POBJ_CLEARED);
        if (targets[members[i]].run == NO_RUN)
            continue;
        pobj_lock_take(&object->lock);
        pobj_visit(object, cut_edge, state);
        pobj_lock_drop(&object->lock);
    }
    for (size_t i = 0; i < size; i++) {
        for (uint32_t cuts = state->vertices[members[i]].next_edge; cuts; cuts--)
            pobj_release(native_of(targets[members[i]].face));
        state->graph->let_go(&targets[members[i]]);
    }
}

void free_garbage(const snapshot *graph, size_t count)
{
    search state = {
        .graph = graph,
        .vertices = pobj_alloc_zeroed(graph->target_count, sizeof(vertex)),
        .order = pobj_alloc(count * sizeof(uint32_t)),
        .first_placed = count,
    };
    for (uint32_t i = 0; i < graph->target_count; i++) {
        if (!graph->targets[i].face)
            continue;
        if (!state.vertices || !state.order)
            graph->let_go(&graph->targets[i]); /* its cycle waits for the next collection */
        else if (!state.vertices[i].number)
            search_from(&state, i);
    }
    for (size_t first = state.first_placed, end = first; first < count; first = end) {
        while (end < count &&
               state.vertices[state.order[end]].parent == state.vertices[state.order[first]].parent)
            end++;
        free_component(&state, state.order + first, end - first);
    }
    free(state.vertices);
    free(state.order);
}
