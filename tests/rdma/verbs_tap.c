// libibverbs with a tap on what it sends, for HUSHRING_TRANSPORT=verbs:FILE. A change on the cable would only fail the
// packets' checksums. WIRETAP_FILE and WIRETAP_FLIP work as in harness/native/wiretap.c, on all but trials.
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int (*realPostSend)(struct ibv_qp*, struct ibv_send_wr*, struct ibv_send_wr**);
static int file = -1;
static size_t flipAt;  // 0: no flip is due

static int postSend(struct ibv_qp* queuePair, struct ibv_send_wr* request, struct ibv_send_wr** refused) {
  static const unsigned char kZeros[64];
  for (int i = 0; i < request->num_sge; ++i) {
    unsigned char* const bytes = (unsigned char*)(uintptr_t)request->sg_list[i].addr;
    const size_t count = request->sg_list[i].length;
    if (count >= sizeof kZeros && memcmp(bytes, kZeros, sizeof kZeros) == 0) continue;
    if (flipAt != 0 && flipAt < count) {
      bytes[flipAt] ^= 1;
      flipAt = 0;
    }
    if (file >= 0 && write(file, bytes, count) != (ssize_t)count) abort();
  }
  return realPostSend(queuePair, request, refused);
}

// The other calls are found in the real library, on which this one depends.
struct ibv_context* ibv_open_device(struct ibv_device* device) {
  struct ibv_context* (*realOpen)(struct ibv_device*) = dlsym(RTLD_NEXT, "ibv_open_device");
  struct ibv_context* const context = realOpen(device);
  if (!context) return NULL;
  if (getenv("WIRETAP_FILE") && file < 0) file = open(getenv("WIRETAP_FILE"), O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (getenv("WIRETAP_FLIP")) flipAt = strtoul(getenv("WIRETAP_FLIP"), NULL, 10);
  realPostSend = context->ops.post_send;
  context->ops.post_send = postSend;
  return context;
}
