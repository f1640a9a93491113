// writer PORT BYTES ENDING: connects on loopback, writes a pattern, and ends at once in the given way.
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int connection;
static size_t left, written;

static void writeRest(void) {
  unsigned char block[251 * 256];
  for (size_t i = 0; i < sizeof block; ++i) block[i] = i % 251;
  while (left > 0) {
    const size_t at = written % sizeof block, most = sizeof block - at;
    const ssize_t count = write(connection, block + at, left < most ? left : most);
    if (count < 0) abort();
    written += count;
    left -= count;
  }
}

static void exitFromHandler(int signal) { _exit(signal == SIGTERM ? 0 : 1); }

static int inDestructor;
__attribute__((destructor)) static void writeLate(void) {
  if (inDestructor) writeRest();
}

int main(int count, char** arguments) {
  if (count != 4) return 2;
  const struct sockaddr_in peer = {AF_INET, htons(strtol(arguments[1], NULL, 10)), {htonl(INADDR_LOOPBACK)}};
  left = strtoul(arguments[2], NULL, 10);
  const char* const ending = arguments[3];
  connection = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(connection, (const struct sockaddr*)&peer, sizeof peer) != 0) return 3;

  if (!strcmp(ending, "stdio")) {
    FILE* const file = fdopen(connection, "w");
    for (; written < left; ++written) putc((int)(written % 251), file);
    return 0;
  }
  inDestructor = !strcmp(ending, "destructor");
  if (inDestructor) return 0;
  writeRest();
  if (!strcmp(ending, "_exit")) _exit(0);
  if (!strcmp(ending, "close")) close(connection);
  if (!strcmp(ending, "exec")) execvp("true", (char*[]){"true", NULL});
  if (!strcmp(ending, "handler")) {
    signal(SIGTERM, exitFromHandler);
    raise(SIGTERM);
  }
  return 0;
}
