#include "base/counters.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/settings.h"
#include "base/thread_pool.h"
#include "harness/native/helpers.h"

namespace hushring::testing {
namespace {

using namespace std::chrono_literals;

TEST(Settings, IgnoreCaseAndSpacesAndTakeUnits) {
  const Settings parsed = Settings::parse({{"HUSHRING_ENGINE", " Device\n"},
                                           {"HUSHRING_CIPHER", "AES256-GCM"},
                                           {"HUSHRING_PORTS", "40000 - 40999"},
                                           {"HUSHRING_TIMEOUT", "1.5"},
                                           {"HUSHRING_REKEY_BYTES", "3 MiB"},
                                           {"HUSHRING_POOL_BYTES", "1g"},
                                           {"HUSHRING_THREADS", "AUTO"},
                                           {"HUSHRING_SOCKETS", "8"},
                                           {"HUSHRING_KEY", ""}});
  EXPECT_EQ(parsed.engine, EngineChoice::kDevice);
  EXPECT_EQ(parsed.cipher, Cipher::kAes256Gcm);
  EXPECT_EQ(parsed.ports.first, 40000);
  EXPECT_EQ(parsed.ports.last, 40999);
  EXPECT_EQ(parsed.timeout, 1500ms);
  EXPECT_EQ(parsed.rekeyBytes, 3U << 20);
  EXPECT_EQ(parsed.poolBytes, 1U << 30);
  EXPECT_EQ(parsed.threads, 0U);
  EXPECT_EQ(parsed.sockets, 8U);
  EXPECT_FALSE(parsed.keyInEnvironment);
}

TEST(Sizes, TakeFractionsAndEverySpellingOfAUnit) {
  constexpr uint64_t kG = 1 << 30;
  for (const auto& [text, bytes] : std::map<std::string_view, uint64_t>{{"1Gi", kG},
                                                                        {"1GiB", kG},
                                                                        {"1 gb", kG},
                                                                        {"1.5G", 3 * kG / 2},
                                                                        {".5Gi", kG / 2},
                                                                        {"0.001T", 1'099'511'627},
                                                                        {"512Mi", kG / 2},
                                                                        {"2.K", 2048},
                                                                        {"7B", 7},
                                                                        {"18446744073709551615", UINT64_MAX}}) {
    EXPECT_EQ(parseSize(text), bytes) << text;
  }
  EXPECT_EQ(parseSize("16777216T"), std::nullopt);
}

TEST(Settings, NameTheVariableOfABadValue) {
  const std::map<std::string, std::vector<std::string_view>> bad = {
      {"HUSHRING_ENGINE", {"gpu", "host,device"}},
      {"HUSHRING_CIPHER", {"none", "aes128"}},
      {"HUSHRING_TRANSPORT", {"plain", "plugin", "plugin:", "tcp:x", "ucx:", "verbs:"}},
      {"HUSHRING_API_TRANSPORT", {"plain", "plugin"}},
      {"HUSHRING_STAGING", {"pinned"}},
      {"HUSHRING_PORTS", {"0", "5-4", "1-65536", "1-2-3", "-5", "5-"}},
      {"HUSHRING_TIMEOUT", {"0", "-1", "nan", "inf", "5m", "1e3", "s", "1,5"}},
      {"HUSHRING_REKEY_BYTES",
       {"0", "65G", "31K", "1T", "G", "-1", "1,5G", "1.2.3G", ".G", "40000.5", "1e1G", "1Gx", "17179869185G"}},
      {"HUSHRING_THREADS", {"0", "65", "4294967297"}},
  };
  for (const auto& [name, values] : bad) {
    for (const std::string_view value : values) {
      const std::map<std::string, std::string_view> environment = {{name, value}};
      EXPECT_THAT(errorOf([&] { Settings::parse(environment); }),
                  HasSubstr(concat(name, " is \"", value, "\", but must")));
    }
  }
}

TEST(Settings, WarnOfAnUnknownNameWithoutItsValue) {
  CapturedLog log;
  Settings::parse({{"HUSHRING_KEYY", "secret"}});
  EXPECT_THAT(log.take(), AllOf(HasSubstr("HUSHRING_KEYY"), Not(HasSubstr("secret"))));
}

TEST(Settings, AreAllInTheManual) {
  const std::string manual = readFile(SOURCE_DIR "/docs/reference/settings.md", 1 << 20);
  for (const std::string_view name : Settings::variableNames()) EXPECT_THAT(manual, HasSubstr(concat('`', name, '`')));
#define EXPECT_DOCUMENTED(enumerator, name) EXPECT_THAT(manual, HasSubstr("`" name "`"));
  HUSHRING_COUNTERS(EXPECT_DOCUMENTED)
}

TEST(Cores, AreCappedByAffinityQuotaAndRanks) {
  EXPECT_EQ((CoreLimits{64, 64, {}, 8}).usable(), 8U);
  EXPECT_EQ((CoreLimits{64, 4, {}, 8}).usable(), 4U);
  EXPECT_EQ((CoreLimits{64, 64, 12.5, 4}).usable(), 3U);
  EXPECT_EQ((CoreLimits{2, 2, 0.5, 8}).usable(), 1U);
}

TEST(Cores, QuotaIsTheTightestOfTheAncestors) {
  const Folder v2, v1;
  EXPECT_EQ(cgroupQuota(v2.path()), std::nullopt);
  v2.write("proc/self/cgroup", "0::/job/step\n");
  v2.write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  v2.write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  v2.write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(cgroupQuota(v2.path()), 2.5);

  v1.write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n");
  v1.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  v1.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cgroupQuota(v1.path()), 3.0);
}

struct Tally final : Task {
  std::array<std::atomic<int>, 16> runs{};
  std::atomic<bool> hold = false, entered = false;

  void runPart(unsigned part) noexcept override {
    entered = true;
    while (hold) std::this_thread::yield();
    ++runs[part];
  }
};

TEST(ThreadPool, RunsEachPartOnce) {
  for (const unsigned helpers : {0, 1, 3}) {
    ThreadPool threadPool(helpers);
    std::array<Tally, 4> tasks;
    for (int round = 1; round <= 200; ++round) {
      for (Tally& task : tasks) threadPool.submit(task, 16);
      for (const Tally& task : tasks) {
        while (!task.finished()) threadPool.help();
        for (const auto& runs : task.runs) ASSERT_EQ(runs, round);
      }
    }
  }
}

TEST(ThreadPool, DropsWithdrawnPartsAndKeepsTheRest) {
  ThreadPool threadPool(1);
  Tally blocker, withdrawn, after;
  blocker.hold = true;
  threadPool.submit(blocker, 1);
  while (!blocker.entered) std::this_thread::yield();
  threadPool.submit(withdrawn, 4);
  threadPool.withdraw(withdrawn);
  threadPool.submit(after, 1);
  blocker.hold = false;
  while (!after.finished()) std::this_thread::yield();
  EXPECT_TRUE(withdrawn.finished());
  EXPECT_FALSE(withdrawn.entered);
  EXPECT_EQ(after.runs[0], 1);
}

TEST(Files, AreReplacedThroughALink) {
  const Folder folder;
  const std::string target = folder.write("target", "old and longer"), link = folder.path() + "/link";
  std::filesystem::create_symlink(target, link);
  replaceFile(link, "new");
  EXPECT_TRUE(std::filesystem::is_symlink(link));
  EXPECT_EQ(readFile(target, 3), "new");
  EXPECT_THAT(errorOf([&] { readFile(target, 2); }), HasSubstr("larger than 2 bytes"));
}

}  // namespace
}  // namespace hushring::testing
