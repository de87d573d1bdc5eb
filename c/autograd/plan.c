/* The order of a backward pass.
 *
 * A node runs after all that consume its outputs and, among those that are ready, the newest runs
 * first: that frees memory in the reverse of the order it was taken, and gives every rank of a
 * distributed program the same order. Leaves come last, unless the caller wants each at once.
 *
 * Input edges never change, so the roots' references keep the whole plan alive. A plan belongs to
 * one sweep, so nothing races. */
#include "passes.h"

static uint32_t *table_slot(const plan *graph, const pobj_object *object)
{
    size_t mask = graph->table_size - 1, i = ((uintptr_t)object * 0x9E3779B97F4A7C15u >> 32) & mask;
    while (graph->table[i] != NO_VERTEX && graph->vertices[graph->table[i]].object != object)
        i = (i + 1) & mask;
    return &graph->table[i];
}

uint32_t find_vertex(const plan *graph, const pobj_object *object)
{
    return graph->table ? *table_slot(graph, object) : NO_VERTEX;
}

static bool grow_table(plan *graph)
{
    free(graph->table);
    graph->table_size = graph->table_size ? graph->table_size * 4 : 32;
    if (!(graph->table = pobj_alloc(graph->table_size * sizeof *graph->table)))
        return false;
    memset(graph->table, 0xff, graph->table_size * sizeof *graph->table);
    for (uint32_t i = 0; i < graph->size; i++)
        *table_slot(graph, graph->vertices[i].object) = i;
    return true;
}

static graph_node *node_at(const plan *graph, uint32_t index)
{
    pobj_object *object = graph->vertices[index].object;
    return as_node(object);
}

static uint32_t input_count_at(const plan *graph, uint32_t index)
{
    return node_at(graph, index) ? node_at(graph, index)->input_count : 0;
}

/* NO_VERTEX if memory ran out. */
static uint32_t add_vertex(plan *graph, pobj_object *object)
{
    if (2 * graph->size >= graph->table_size && !grow_table(graph))
        return NO_VERTEX;
    uint32_t *slot = table_slot(graph, object);
    if (*slot == NO_VERTEX && graph->slot_count < NO_VERTEX - MAX_OUTPUTS &&
        pobj_reserve((void **)&graph->vertices, &graph->capacity, graph->size, 1, sizeof(vertex))) {
        *slot = (uint32_t)graph->size++;
        graph->vertices[*slot] =
            (vertex){.object = object, .first_slot = (uint32_t)graph->slot_count};
        graph->slot_count += node_at(graph, *slot) ? node_at(graph, *slot)->output_count : 1;
    }
    return *slot;
}

/* A node is numbered after all that it depends on. So if one thread made everything that is wanted,
 * a node that it made before the first of those leads to none. Gives that serial, or else 0. */
static int first_wanted(PyObject *wanted, uint64_t *first)
{
    *first = 0;
    for (Py_ssize_t i = 0, found = 0; wanted != Py_None && i < PyTuple_GET_SIZE(wanted); i++) {
        origin from;
        if (origin_from_python(PyTuple_GET_ITEM(wanted, i), &from) < 0)
            return -1;
        if (!from.target)
            continue;
        uint64_t serial = pobj_type_of(from.target) == node_type
                              ? ((graph_node *)from.target)->made.serial
                              : ((graph_tensor *)from.target)->made.serial;
        if (!found++ || serial_follows(*first, serial)) {
            *first = serial;
        } else if (serial != *first && !serial_follows(serial, *first)) {
            *first = 0;
            break;
        }
    }
    return 0;
}

static bool discover(plan *graph, uint64_t first)
{
    for (uint32_t i = 0; i < graph->size; i++) {
        graph_node *node = node_at(graph, i);
        graph->vertices[i].first_edge = (uint32_t)graph->edge_count;
        if (!node)
            continue;
        if (!pobj_reserve((void **)&graph->edges, &graph->edge_capacity, graph->edge_count,
                          node->input_count, sizeof *graph->edges))
            return false;
        for (uint32_t j = 0; j < node->input_count; j++) {
            pobj_object *target = target_of_input(&node->inputs[j]);
            if (first && pobj_type_of(target) == node_type &&
                serial_follows(first, ((graph_node *)target)->made.serial))
                target = NULL;
            uint32_t child = target ? add_vertex(graph, target) : NO_VERTEX;
            if (target && child == NO_VERTEX)
                return false;
            if (target)
                graph->vertices[child].waiting++;
            graph->edges[graph->edge_count++] = child;
        }
    }
    return true;
}

/* A binary heap of ready vertices, with the newest node above the others. */
typedef struct {
    uint64_t age;
    uint32_t index;
} ready;

static void push(ready *heap, size_t *size, const plan *graph, uint32_t index)
{
    graph_node *node = node_at(graph, index);
    uint64_t leaf_age = (graph->leaves_early ? UINT64_MAX : NO_VERTEX) - index;
    ready item = {node ? ((uint64_t)1 << 63 | node->made.serial) : leaf_age, index};
    size_t i = (*size)++;
    for (; i && heap[(i - 1) / 2].age < item.age; i = (i - 1) / 2)
        heap[i] = heap[(i - 1) / 2];
    heap[i] = item;
}

static uint32_t pop(ready *heap, size_t *size)
{
    uint32_t top = heap[0].index;
    ready item = heap[--*size];
    size_t i = 0;
    for (size_t child; (child = 2 * i + 1) < *size; i = child) {
        child += child + 1 < *size && heap[child + 1].age > heap[child].age;
        if (heap[child].age <= item.age)
            break;
        heap[i] = heap[child];
    }
    heap[i] = item;
    return top;
}

static bool sort(plan *graph)
{
    ready *heap = pobj_alloc((graph->size + 1) * sizeof *heap);
    graph->order = pobj_alloc(graph->size * sizeof *graph->order + graph->slot_count + 1);
    if (!heap || !graph->order) {
        free(heap);
        return false;
    }
    graph->marks = memset(graph->order + graph->size, 0, graph->slot_count);
    size_t size = 0, done = 0;
    for (uint32_t i = 0; i < graph->size; i++)
        if (!graph->vertices[i].waiting)
            push(heap, &size, graph, i);
    while (size) {
        uint32_t index = graph->order[done++] = pop(heap, &size);
        for (uint32_t j = 0; j < input_count_at(graph, index); j++) {
            uint32_t child = graph->edges[graph->vertices[index].first_edge + j];
            if (child != NO_VERTEX && !--graph->vertices[child].waiting)
                push(heap, &size, graph, child);
        }
    }
    free(heap);
    return true;
}

/* Sets a mark on the slot of each origin in the tuple that is part of the plan. */
static int mark_slots(plan *graph, PyObject *origins, uint8_t mark)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(origins); i++) {
        origin from;
        if (origin_from_python(PyTuple_GET_ITEM(origins, i), &from) < 0)
            return -1;
        uint32_t index = from.target ? find_vertex(graph, from.target) : NO_VERTEX;
        if (index != NO_VERTEX)
            graph->marks[graph->vertices[index].first_slot + from.index] |= mark;
    }
    return 0;
}

static void reach(plan *graph, uint32_t index, uint32_t output)
{
    uint8_t *mark = &graph->marks[graph->vertices[index].first_slot + output];
    if (!(*mark & SLOT_BLOCKED)) {
        *mark |= SLOT_REACHED;
        graph->vertices[index].reached = true;
    }
}

/* Drops the edges that end in a blocked slot, or lead to nothing that is wanted. */
static void prune(plan *graph, const origin *roots, size_t root_count, bool all_wanted)
{
    for (size_t i = 0; i < root_count; i++)
        if (roots[i].target)
            reach(graph, find_vertex(graph, roots[i].target), roots[i].index);
    for (size_t i = 0; i < graph->size; i++) {
        uint32_t index = graph->order[i], *edges = graph->edges + graph->vertices[index].first_edge;
        for (uint32_t j = 0; graph->vertices[index].reached && j < input_count_at(graph, index);
             j++)
            if (edges[j] != NO_VERTEX)
                reach(graph, edges[j], node_at(graph, index)->inputs[j].index);
    }
    for (size_t i = graph->size; i--;) {
        uint32_t index = graph->order[i];
        vertex *at = &graph->vertices[index];
        for (uint32_t j = 0; at->reached && j < input_count_at(graph, index); j++) {
            uint32_t *edge = &graph->edges[at->first_edge + j];
            if (*edge == NO_VERTEX)
                continue;
            const vertex *child = &graph->vertices[*edge];
            uint8_t mark = graph->marks[child->first_slot + node_at(graph, index)->inputs[j].index];
            if (!(mark & SLOT_BLOCKED) && (all_wanted || child->runs || (mark & SLOT_WANTED)))
                at->runs = true;
            else
                *edge = NO_VERTEX;
        }
    }
}

int make_plan(plan *graph, const origin *roots, size_t root_count, PyObject *wanted,
              PyObject *blocked)
{
    uint64_t first;
    if (first_wanted(wanted, &first) < 0)
        return -1;
    bool ok = true;
    for (size_t i = 0; i < root_count && ok; i++)
        ok = !roots[i].target || add_vertex(graph, roots[i].target) != NO_VERTEX;
    if (!ok || !discover(graph, first) || !sort(graph)) {
        PyErr_NoMemory();
        return -1;
    }
    if (mark_slots(graph, blocked, SLOT_BLOCKED) < 0 ||
        (wanted != Py_None && mark_slots(graph, wanted, SLOT_WANTED) < 0))
        return -1;
    prune(graph, roots, root_count, wanted == Py_None);
    return 0;
}

void free_plan(plan *graph)
{
    free(graph->vertices);
    free(graph->edges);
    free(graph->order);
    free(graph->table);
    *graph = (plan){0};
}
