// Lists the builds of the kernels that this processor can run, best first. It is a library of its
// own, compiled for any processor, since merely loading one of those builds may run its
// instructions.

extern "C" __attribute__((visibility("default"))) const char* stackwise_instruction_set() {
#if defined(__aarch64__)
  return "neon";
#else
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "";
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? "avx512 avx2" : "avx2";
#endif
}
