/* What strict.c exports. cffi reads this file as it is. */
typedef struct node node;

long misuses(void);
long nodes_alive(void);
long serial_of(node *self);
long freed_at(long serial);

node *node_new(node *parent);
int node_open(node *parent, int status, node **made);
void node_free(node *self);
int node_finish(node *self, int status);
void node_free_in(node *root, node *self);
node *node_resize(node *self);
node *node_ref(node *self);
void node_unref(node *self);
int node_count(node *self);

int node_get(node *self);
int node_use(node *self);
int node_use_two(node *one, node *other);
int node_call(node *self, int (*function)(node *));
node *node_part(node *self);
node *node_parent(node *self);
void node_measure(node *self, int *width, double *height);
char *node_data(node *self);

int node_hold(node *self, node *item);
int node_let_go(node *self, node *item);
void node_set_buffer(node *self, char *buffer);
void node_set_sink(node *self, int (*sink)(node *));

void *block_new(void);
int block_get(void *block);
void block_free(void *block);
