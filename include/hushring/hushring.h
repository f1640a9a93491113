/* Hushring's C API: encrypted messages and collectives for programs without NCCL. docs/reference/c-api.md is the guide.
 *
 * Every function may be called from any thread. Buffers are host memory, or memory of the communicator's GPU.
 * The first failure of a communicator is final: it ends all that is pending, on every rank, and all that follows. */
#ifndef HUSHRING_HUSHRING_H_
#define HUSHRING_HUSHRING_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum hushring_status {
  HUSHRING_SUCCESS = 0,
  HUSHRING_ERROR_USAGE = 1,          /* an argument, a setting or a key is wrong */
  HUSHRING_ERROR_SYSTEM = 2,         /* this machine refused or ran out of something */
  HUSHRING_ERROR_PEER = 3,           /* another rank failed, died, is absent or made another call */
  HUSHRING_ERROR_AUTHENTICATION = 4, /* bytes were changed on the way, or the keys differ */
  HUSHRING_ERROR_CUDA = 5,
  HUSHRING_ERROR_INTERNAL = 6
} hushring_status;

/* The message of the calling thread's last error. It lasts until that thread's next one. */
const char* hushring_last_error(void);
/* As in "0.1.0". */
const char* hushring_version(void);

/* These have NCCL's numbers, as far as NCCL has them. */
typedef enum hushring_type {
  HUSHRING_INT8 = 0,
  HUSHRING_UINT8 = 1,
  HUSHRING_INT32 = 2,
  HUSHRING_UINT32 = 3,
  HUSHRING_INT64 = 4,
  HUSHRING_UINT64 = 5,
  HUSHRING_FLOAT16 = 6,
  HUSHRING_FLOAT32 = 7,
  HUSHRING_FLOAT64 = 8,
  HUSHRING_BFLOAT16 = 9
} hushring_type;

typedef enum hushring_op {
  HUSHRING_SUM = 0,
  HUSHRING_PROD = 1,
  HUSHRING_MAX = 2,
  HUSHRING_MIN = 3,
  HUSHRING_AVG = 4, /* the sum divided by the number of ranks. A sum of integers wraps; one of floats cannot overflow */
  HUSHRING_AND = 5, /* this and the next two are for integers */
  HUSHRING_OR = 6,
  HUSHRING_XOR = 7
} hushring_op;

typedef struct hushring_comm hushring_comm;
typedef struct hushring_request hushring_request;

/* A cudaStream_t of the communicator's GPU. An operation leaves its buffers alone until the work that was in the stream
 * at the call has finished. NULL means the default stream for device buffers, and no stream for host buffers. The
 * operation is not part of the stream: its end is seen through hushring_test or hushring_wait. */
typedef struct CUstream_st* hushring_stream;

/* ---- Communicators ---- */

/* A key-value store that every rank can reach, such as PyTorch's. It need not be trusted, and holds no secret. */
typedef struct hushring_store {
  void* context;
  /* Replaces any value that the key has. Returns 0 on success. */
  int (*set)(void* context, const char* key, const void* value, size_t bytes);
  /* Copies the value, which has that many bytes, and returns 0. Returns 1 if the key is absent, for which it may wait
   * up to timeout_ms, and anything else on failure. */
  int (*get)(void* context, const char* key, void* value, size_t bytes, int timeout_ms);
} hushring_store;

/* Start from HUSHRING_CONFIG_INIT. Nothing that it points to is used after hushring_comm_create has returned. */
typedef struct hushring_config {
  size_t struct_size;
  /* Both -1: from torchrun, mpirun or Slurm. */
  int rank, size;
  /* The GPU whose buffers it takes, or -1 for host buffers only. */
  int device;
  /* Every rank gives the same name and creation number, and connections of one communicator cannot be passed off as
   * another's. NULL is the empty name; -1 counts this rank's earlier attempts under the name. */
  const char* name;
  int64_t creation;
  /* Where the ranks meet: rank 0's "HOST:PORT", or a store. With neither, HUSHRING_RENDEZVOUS or the launcher says. */
  const char* address;
  const hushring_store* store;
  /* NULL: HUSHRING_KEY_FILE or HUSHRING_KEY. */
  const char* key_file;
  /* For parties that distrust each other: what `hushring pubkey` prints, for each rank. The key is then this party's
   * own, and all traffic is sealed, even on one host. */
  const char* const* public_keys;
  /* Ranks with equal ids are one node. NULL: HUSHRING_HOSTID, NCCL_HOSTID, or the machine's identity. */
  const char* host_id;
  /* A JSON file that gives the size, the public keys and, unless one is set above, the address.
   * See docs/guide/mpc.md. */
  const char* party_file;
  /* For a communicator of only some of the file's parties: each rank's number in the file. It needs the size. */
  const int* parties;
  /* How long to wait for the other ranks in a store. 0 leaves that to HUSHRING_TIMEOUT. */
  uint64_t store_timeout_ms;
} hushring_config;

#define HUSHRING_CONFIG_INIT \
  {sizeof(hushring_config), -1, -1, -1, NULL, -1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0}

/* Returns once every rank has joined, or fails after a few times HUSHRING_TIMEOUT, or store_timeout_ms. NULL is the
 * default configuration. */
hushring_status hushring_comm_create(const hushring_config* config, hushring_comm** comm);
/* Waits until the other ranks' machines have what this rank has sent, but for no call of theirs. Operations that are
 * still pending fail, here and there. No other call on the communicator or its requests may be under way. The requests
 * stay valid afterwards. NULL is ignored. */
hushring_status hushring_comm_destroy(hushring_comm* comm);
/* Fails the communicator on every rank, and returns once no buffer is in use. It ends other threads' waits. A GPU that
 * does not finish a started job within 5 s counts as lost: it may still write that job's buffer. */
hushring_status hushring_comm_abort(hushring_comm* comm);

/* These give -1 for a null communicator or a rank that does not exist. Nodes count from 0. */
int hushring_comm_rank(const hushring_comm* comm);
int hushring_comm_size(const hushring_comm* comm);
int hushring_comm_nodes(const hushring_comm* comm);
int hushring_comm_node_of(const hushring_comm* comm, int rank);

/* For the allreduces that are called or initialised from now on: a value of HUSHRING_ALGO, the same on every rank. */
hushring_status hushring_comm_set_algorithm(hushring_comm* comm, const char* algorithm);

/* A thread that blocks on this communicator calls the hook between its polls, in place of yielding or sleeping, to keep
 * another library's traffic moving. The hook must return soon, and not use this communicator. NULL removes it. No other
 * call on the communicator may be under way. */
hushring_status hushring_comm_set_wait_hook(hushring_comm* comm, void (*hook)(void* context), void* context);

/* How HUSHRING_ALLREDUCE=hear masks an allreduce of floats. docs/guide/hear.md says what each scheme hides. */
typedef enum hushring_masking {
  HUSHRING_MASK_SHARED_EXPONENTS = 0, /* fewer bytes, but a value is lost beside a far larger one among 32 */
  HUSHRING_MASK_OWN_EXPONENTS = 1,    /* the default: no element affects another */
  HUSHRING_MASK_FIXED_POINT = 2,      /* every |x| is below 2^parameter; one that is not fails the communicator */
  HUSHRING_MASK_HFP = 3,    /* HFP's product and sum v1; the parameter is gamma. Weaker; needs HUSHRING_VERIFY=off */
  HUSHRING_MASK_HFP_V2 = 4, /* the same with sum v2 */
  HUSHRING_MASK_NOTHING = 5 /* seal with AES-GCM instead, integers too */
} hushring_masking;

/* Like hushring_comm_set_algorithm, and refused without HUSHRING_ALLREDUCE=hear. The parameter is 0 where the scheme
 * has none. What the scheme cannot carry is sealed with AES-GCM. */
hushring_status hushring_comm_set_masking(hushring_comm* comm, hushring_masking masking, int parameter);

/* ---- Requests ----
 * A function named hushring_i... returns a request at once, and the operation goes on in the background. Its buffers
 * belong to the library until test or wait has seen it end. That frees the request and sets it to NULL, even after a
 * failure, unless it is persistent. A null request counts as done. `bytes` may be NULL, and gets a message's size. */

hushring_status hushring_test(hushring_request** request, int* done, uint64_t* bytes);
hushring_status hushring_wait(hushring_request** request, uint64_t* bytes);

/* ---- Point to point ----
 * Messages from one rank to another on one lane pair up with receives in order. Lanes are independent of each other.
 * A receive may be larger than its message. A send ends when its buffer may be reused, which may take its receive. */

#define HUSHRING_LANES 64

hushring_status hushring_send(hushring_comm* comm, const void* data, uint64_t bytes, int peer, int lane,
                              hushring_stream stream);
hushring_status hushring_isend(hushring_comm* comm, const void* data, uint64_t bytes, int peer, int lane,
                               hushring_stream stream, hushring_request** request);
hushring_status hushring_recv(hushring_comm* comm, void* data, uint64_t capacity, int peer, int lane,
                              hushring_stream stream, uint64_t* bytes);
hushring_status hushring_irecv(hushring_comm* comm, void* data, uint64_t capacity, int peer, int lane,
                               hushring_stream stream, hushring_request** request);

/* A tagged receive takes the oldest message with its tag from its peer, or from any. It stores the sender at `source`,
 * which may be NULL and is one of its buffers. A lane carries messages with tags or without, never both. */

#define HUSHRING_ANY_PEER (-1)

hushring_status hushring_isend_tagged(hushring_comm* comm, const void* data, uint64_t bytes, int peer, int lane,
                                      uint64_t tag, hushring_stream stream, hushring_request** request);
hushring_status hushring_irecv_tagged(hushring_comm* comm, void* data, uint64_t capacity, int peer, int lane,
                                      uint64_t tag, int* source, hushring_stream stream, hushring_request** request);

/* ---- Collectives ----
 * Every rank makes the same calls in the same order, and they run in that order. Counts are in elements. Every rank
 * gets the same bits, and so does every repeat. A rank's two buffers are both on the host or both on its GPU. */

/* In place if input == output. */
hushring_status hushring_allreduce(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                   hushring_type type, hushring_op op, hushring_stream stream);
hushring_status hushring_iallreduce(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                    hushring_type type, hushring_op op, hushring_stream stream,
                                    hushring_request** request);

/* The input holds a block for each rank, of `count` elements or of counts[rank], and the output gets the reduction of
 * this rank's. In place if the output is that block of the input. */
hushring_status hushring_reduce_scatter(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                        hushring_type type, hushring_op op, hushring_stream stream);
hushring_status hushring_ireduce_scatter(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                         hushring_type type, hushring_op op, hushring_stream stream,
                                         hushring_request** request);
hushring_status hushring_reduce_scatterv(hushring_comm* comm, const void* input, void* output, const uint64_t* counts,
                                         hushring_type type, hushring_op op, hushring_stream stream);
hushring_status hushring_ireduce_scatterv(hushring_comm* comm, const void* input, void* output, const uint64_t* counts,
                                          hushring_type type, hushring_op op, hushring_stream stream,
                                          hushring_request** request);

/* The output gets each rank's input in turn, of `count` elements or of counts[rank]. In place if the input is this
 * rank's block of the output. */
hushring_status hushring_allgather(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                   hushring_type type, hushring_stream stream);
hushring_status hushring_iallgather(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                    hushring_type type, hushring_stream stream, hushring_request** request);
hushring_status hushring_allgatherv(hushring_comm* comm, const void* input, void* output, const uint64_t* counts,
                                    hushring_type type, hushring_stream stream);
hushring_status hushring_iallgatherv(hushring_comm* comm, const void* input, void* output, const uint64_t* counts,
                                     hushring_type type, hushring_stream stream, hushring_request** request);

/* Only the root's input is read. In place if input == output. */
hushring_status hushring_broadcast(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                   hushring_type type, int root, hushring_stream stream);
hushring_status hushring_ibroadcast(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                    hushring_type type, int root, hushring_stream stream, hushring_request** request);

hushring_status hushring_barrier(hushring_comm* comm);
hushring_status hushring_ibarrier(hushring_comm* comm, hushring_request** request);

/* A persistent allreduce is planned once, without the other ranks. Each hushring_start then counts as a call of
 * hushring_iallreduce, and is ended by test or wait. */
hushring_status hushring_allreduce_init(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                        hushring_type type, hushring_op op, hushring_request** request);
hushring_status hushring_start(hushring_request* request, hushring_stream stream);
/* Frees any request and sets it to NULL. It refuses one that is still running. */
hushring_status hushring_request_free(hushring_request** request);

#ifdef __cplusplus
}
#endif

#endif
