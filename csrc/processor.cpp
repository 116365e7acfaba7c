#include "processor.h"

#include <stdexcept>

#include "agreement.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace headlong {
namespace {

#ifdef __x86_64__
constexpr std::uint64_t kKernelMode = 0x9fc0;  // Exceptions masked, flush to zero, denormals zero.
std::uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kKernelMode = std::uint64_t{1} << 24;  // Flush to zero.
std::uint64_t read_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "Headlong's kernels need an x86-64 or a 64-bit Arm processor"
#endif

#ifdef __x86_64__
// A row's bits are the same on tiles and on vectors only if the unit sums as its model does.
bool amx_usable() {
  static const bool kUsable = amx_permitted() && kernels_agree(amx::kKernels, amx_model::kKernels);
  return kUsable;
}
#else
struct ArmFeatures {
  bool dot_product;
  bool i8mm_and_bf16;
  bool apple;
};

ArmFeatures arm_features() {
#ifdef __linux__
  constexpr std::uint64_t kI8mmAndBf16 = 1U << 13 | 1U << 14;  // Older headers lack their names.
  constexpr std::uint64_t kApple = 0x61;
  std::uint64_t identity = 0;
  if ((getauxval(AT_HWCAP) & HWCAP_CPUID) != 0) asm volatile("mrs %0, midr_el1" : "=r"(identity));
  return {.dot_product = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0,
          .i8mm_and_bf16 = (getauxval(AT_HWCAP2) & kI8mmAndBf16) == kI8mmAndBf16,
          .apple = (identity >> 24 & 0xff) == kApple};
#else
  const auto has = [](const char* name) {
    int value = 0;
    std::size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  // Every Mac with an Arm processor has the dot-product instructions.
  return {.dot_product = true,
          .i8mm_and_bf16 = has("hw.optional.arm.FEAT_I8MM") && has("hw.optional.arm.FEAT_BF16"),
          .apple = true};
#endif
}
#endif

std::vector<const Kernels*> find_runnable([[maybe_unused]] bool try_amx) {
  std::vector<const Kernels*> runnable;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (__builtin_cpu_supports("avx512bf16")) {
          if (try_amx && amx_usable()) runnable.push_back(&amx::kKernels);
          // Intel's vectors multiply bfloat16 pairs at half their rate in float32.
          if (!__builtin_cpu_is("intel")) runnable.push_back(&avx512_bf16::kKernels);
        }
        runnable.push_back(&avx512_vnni::kKernels);
      }
      runnable.push_back(&avx512::kKernels);
    }
    runnable.push_back(&avx2::kKernels);
  }
#else
  if (const ArmFeatures arm = arm_features(); arm.dot_product) {
    if (arm.i8mm_and_bf16) runnable.push_back(&neon_i8mm::kKernels);
    // On Apple's cores smmla is no faster than sdot, and bfdot is slower than float32.
    runnable.insert(arm.apple ? runnable.begin() : runnable.end(), &neon::kKernels);
  }
#endif
  runnable.push_back(&portable::kKernels);
#ifdef __x86_64__
  if (has_avx2) runnable.push_back(&amx_model::kKernels);
#endif
  return runnable;
}

}  // namespace

// Linux saves the tiles only for a process that has asked. Its threads and forks inherit that.
bool amx_permitted() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kBFloat16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kBFloat16AndTiles) == kBFloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<const Kernels*> runnable_kernels() { return find_runnable(true); }

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : find_runnable(name == "amx")) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the kernels named '" + name + "'");
}

void relax() {
#ifdef __x86_64__
  _mm_pause();
#else
  asm volatile("isb");
#endif
}

FloatMode::FloatMode() : saved_(read_mode()) { write_mode(kKernelMode); }

FloatMode::~FloatMode() { write_mode(saved_); }

}  // namespace headlong
