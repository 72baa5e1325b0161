// A WASI program that does what its first argument says. Every hog is bounded.
#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wasi/api.h>

#ifdef NEEDY
__attribute__((import_module("host"), import_name("launch"))) void launch(void);
#endif

static int work(const char *argument) {
  char line[64] = "";
  FILE *words = fopen("data/words", "r"), *result = fopen("result", "w");
  DIR *data = opendir("data");
  if (!words || !result || !data || fopen(".env", "r") || !fgets(line, sizeof line, stdin)) return 1;
  for (struct dirent *entry; (entry = readdir(data));)
    if (entry->d_name[0] != '.') fprintf(result, "%s\n", entry->d_name);
  for (int byte; (byte = fgetc(words)) != EOF;) fputc(toupper(byte), result);
  printf("%s %s %s", argument, getenv("NAME"), line);
  return fclose(result);
}

static void (*volatile deeper)(void);
static volatile int depth;

static void recurse(void) {
  deeper();
  depth++;
}

static int addresses(void) {
  __wasi_ciovec_t outside = {(const uint8_t *)0xfffffff0, 64};
  __wasi_size_t count;
  int results[] = {__wasi_fd_write(1, &outside, 1, &count), __wasi_random_get((uint8_t *)0xffffff00, 0xffffffff),
                   __wasi_clock_time_get(0, 0, (__wasi_timestamp_t *)0xfffffffc), __wasi_fd_close(900)};
  return printf("%d %d %d %d\n", results[0], results[1], results[2], results[3]) < 0;
}

int main(int count, char **words) {
#ifdef NEEDY
  launch();
#endif
  const char *wish = count > 1 ? words[1] : "";
  if (!strcmp(wish, "work")) return work(words[2]);
  if (!strcmp(wish, "addresses")) return addresses();
  if (!strcmp(wish, "trap")) abort();
  if (!strcmp(wish, "recurse")) (deeper = recurse)();
  while (!strcmp(wish, "spin")) depth++;
  for (int mebibytes = 0; !strcmp(wish, "hog") && mebibytes < 256; mebibytes++) __builtin_wasm_memory_grow(0, 16);
  return puts("hello") < 0;
}
