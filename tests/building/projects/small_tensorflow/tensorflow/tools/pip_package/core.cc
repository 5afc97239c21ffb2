// It needs a newer libstdc++ than CentOS 7's, and the compiler uses AVX for it wherever it may.
#include <filesystem>
#include <string>

extern "C" double dot(const double* first, const double* second, int count) {
  double sum = 0;
  for (int at = 0; at < count; ++at) sum += first[at] * second[at];
  return sum;
}

extern "C" const char* describe() {
#if defined(__AVX__)
  static const std::string level = "avx";
#elif defined(__SSE4_2__)
  static const std::string level = "sse4.2";
#else
  static const std::string level = "baseline";
#endif
  static const std::string text = std::filesystem::path("/built/../for/" + level).lexically_normal();
  return text.c_str();
}
