// Runs under qemu. Calls the kernels of the library that it is given, on operands that come through a pipe.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

static int64_t threads;

extern "C" int torch_get_num_threads(uint32_t* count) { return *count = threads, 0; }

extern "C" int torch_parallel_for(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                                  void* context) {
  std::vector<std::jthread> started;
  for (int64_t i = begin; i < end; ++i) started.emplace_back(body, i, i + 1, context);
  return 0;
}

static int64_t word() {
  int64_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
  return value;
}

int main(int, char** arguments) {
  enum Kind { kInteger, kDouble, kBuffer };
  constexpr int64_t kPage = 65536;
  struct Buffer {
    char *mapping, *data;
    int64_t mapped, size;
  };
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  while (true) {
    std::string name(word(), 0);
    fread(name.data(), 1, name.size(), stdin);
    threads = word();
    std::vector<Buffer> buffers;
    int64_t w[14] = {}, *next = w;
    double real = 0;
    for (int64_t count = word(); count--;) {
      const int64_t kind = word(), value = word();
      if (kind == kInteger) *next++ = value;
      if (kind == kDouble) std::memcpy(&real, &value, sizeof real);
      if (kind != kBuffer) continue;
      // It ends at a page that cannot be read.
      const int64_t open = (value + kPage - 1) / kPage * kPage;
      char* mapping =
          static_cast<char*>(mmap(nullptr, open + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
      mprotect(mapping, open, PROT_READ | PROT_WRITE);
      buffers.push_back({mapping, mapping + open - value, open + kPage, value});
      fread(buffers.back().data, 1, value, stdin);
      *next++ = int64_t(buffers.back().data);
    }
    // A double goes in a register of its own, wherever it is among the arguments.
    auto kernel = reinterpret_cast<int (*)(...)>(dlsym(library, name.c_str()));
    const int status =
        kernel(real, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13]);
    fputc(status, stdout);
    for (const Buffer& buffer : buffers) {
      fwrite(buffer.data, 1, buffer.size, stdout);
      munmap(buffer.mapping, buffer.mapped);
    }
    fflush(stdout);
  }
}
