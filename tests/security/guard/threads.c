// threads exit|cancel: a program whose other threads are in socket calls when it exits, or when it cancels them.
#include <arpa/inet.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

static int listener;

static void* readForEver(void* socket) {
  char byte;
  while (read((int)(intptr_t)socket, &byte, 1) == 1) {
  }
  _exit(9);
}

static void* acceptCancelled(void* pending) {
  if (pending) pthread_cancel(pthread_self());
  accept(listener, NULL, NULL);
  return NULL;
}

int main(int count, char** arguments) {
  struct sockaddr_in own = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  struct sockaddr* const address = (struct sockaddr*)&own;
  socklen_t size = sizeof own;
  listener = socket(AF_INET, SOCK_STREAM, 0);
  if (count != 2 || bind(listener, address, size) || listen(listener, 8) || getsockname(listener, address, &size))
    return 2;

  pthread_t thread;
  for (intptr_t i = 0; i < 4; ++i) {
    if (!strcmp(arguments[1], "exit")) {
      const int caller = socket(AF_INET, SOCK_STREAM, 0);
      if (connect(caller, address, size)) return 3;
      pthread_create(&thread, NULL, readForEver, (void*)(intptr_t)accept(listener, NULL, NULL));
    } else {
      void* result = NULL;
      pthread_create(&thread, NULL, acceptCancelled, (void*)(i % 2));
      usleep(10000);
      pthread_cancel(thread);
      if (pthread_join(thread, &result) || result != PTHREAD_CANCELED) return 4;
    }
  }
  usleep(10000);
  return 0;
}
