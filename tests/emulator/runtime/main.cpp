// Reads a job from standard input, loads the kernel and runs it.
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <iostream>

#include "machine.h"

namespace emu {
static void* kernel_base;

// The kernel's frames on a thread's stack, innermost first, as offsets that Python turns into lines.
std::string call_sites(void* frame) {
  std::string sites;
  for (void** link = (void**)frame; link; link = (void**)link[0]) {
    Dl_info info;
    if (!dladdr(link[1], &info)) break;
    char text[32];
    snprintf(text, sizeof text, " @%lx", (char*)link[1] - (char*)kernel_base - 1);
    if (info.dli_fbase == kernel_base) sites += text;
    else if (!sites.empty()) break;
  }
  return sites;
}

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  if (current) {
    fprintf(stderr, "\nblock %u, thread %u", current->block->index, current->index);
    fputs(call_sites(__builtin_frame_address(0)).c_str(), stderr);
  }
  _exit(1);
}

static void* read_tensor_map(const std::vector<u8*>& buffers) {
  auto* map = new (std::align_val_t(128)) TensorMap{TENSOR_MAP_MAGIC};
  u64 buffer, offset;
  std::cin >> buffer >> offset >> map->rank >> map->element_bytes >> map->swizzle_bytes;
  map->address = (u64)buffers[buffer] + offset;
  for (u32 axis = 0; axis < map->rank; axis++) std::cin >> map->shape[axis] >> map->strides[axis] >> map->box[axis];
  return map;
}
}  // namespace emu

int main(int, char** command) {
  using namespace emu;
  std::cin >> launch.blocks >> launch.threads >> launch.shared_bytes >> launch.cluster >> launch.lanes >>
      launch.dependent >> launch.reverse >> launch.eager;
  std::vector<u8*> buffers;
  std::vector<void*> arguments;
  for (std::string word; std::cin >> word;) {
    std::string name, role;
    u64 number, alignment;
    if (word == "buffer") {
      std::cin >> name >> role >> number >> alignment;
      buffers.push_back(map_buffer(name, role, std::to_string(buffers.size()), number, alignment));
    } else if (word == "pointer") {
      std::cin >> number;
      arguments.push_back(buffers[number]);
    } else {
      arguments.push_back(read_tensor_map(buffers));
    }
  }

  void* library = dlopen(command[1], RTLD_NOW);
  if (!library) fail("%s", dlerror());
  auto entry = (void (*)(void**))dlsym(library, "emu_entry");
  Dl_info info;
  dladdr((void*)entry, &info);
  kernel_base = info.dli_fbase;
  signal(SIGFPE, [](int) { fail("integer division by zero"); });
  signal(SIGSEGV, [](int) { fail("access through a wild pointer"); });
  signal(SIGALRM, [](int) { fail("the kernel did not end"); });
  alarm(300);
  run_grid([&] { entry(arguments.data()); });
  _exit(0);
}
