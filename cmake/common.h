// What Precompile.cmake precompiles. clang-tidy sees none of it, and so finds a file that lacks an include of its own.
#if !defined(__clang__) && __cplusplus >= 202002
#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <span>
#include <sstream>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#ifdef HUSHRING_WITH_GTEST
#include <gmock/gmock.h>
#endif
#endif
