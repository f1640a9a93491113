#include "crypto/job_key.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <numeric>
#include <thread>

#include "base/file.h"
#include "harness/native/helpers.h"

namespace hushring::testing {
namespace {

// The bytes 224 to 255, as coreutils' base64 writes them.
const std::string kLine = "4OHi4+Tl5ufo6err7O3u7/Dx8vP09fb3+Pn6+/z9/v8=";

void expectKnownKey(const JobKey& key) {
  Secret expected;
  std::iota(expected.begin(), expected.end(), 224);
  EXPECT_EQ(hex(key.secret()), hex(expected));
}

std::string utf16(std::string_view text, bool little) {
  std::string wide = little ? "\xFF\xFE" : "\xFE\xFF";
  for (const char c : text) wide += little ? std::string{c, 0} : std::string{0, c};
  return wide;
}

TEST(JobKey, IsReadAsEditorsSaveIt) {
  for (const std::string& text : {kLine, kLine + "\r\n", "\xEF\xBB\xBF" + kLine + "\n", "\n\n  " + kLine + " \t\n\n",
                                  utf16(kLine + "\r\n", true), utf16(kLine, false)}) {
    expectKnownKey(JobKey::parse(asBytes(text), "it"));
  }
  EXPECT_EQ(asText(JobKey::parse(asBytes(kLine), "it").line()), kLine + "\n");
}

TEST(JobKey, SurvivesARoundTrip) {
  for (int i = 0; i < 500; ++i) {
    const JobKey key = JobKey::generate();
    ASSERT_EQ(hex(JobKey::parse(key.line(), "it").secret()), hex(key.secret()));
  }
}

TEST(JobKey, ErrorsNameTheCauseAndNotTheKey) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "is empty"},
      {"\xEF\xBB\xBF \r\n", "is empty"},
      {kLine.substr(0, 22) + "==", "too short"},
      {kLine.substr(0, 43), "too short"},
      {kLine.substr(0, 43) + "A", "too long"},
      {kLine.substr(0, 43) + "AAAA=", "too long"},
      {kLine + "\n" + kLine, "more than one line"},
      {kLine + " # note", "malformed"},
      {'"' + kLine + '"', "character 1 is not base64"},
      {kLine.substr(0, 42) + "==", "malformed"},
      {kLine.substr(0, 42) + "9=", "malformed"},
      {kLine.substr(0, 20) + '\0' + kLine.substr(21), "character 21 is not base64"},
      {std::string(43, 'A') + "=", "all zeros"},
      {std::string(5000, 'A'), "far too long"},
  };
  for (const auto& [text, cause] : cases) {
    const ConstBytes bytes = asBytes(text);
    EXPECT_THAT(errorOf([&] { JobKey::parse(bytes, "the source"); }),
                AllOf(HasSubstr("the source"), HasSubstr(cause), Not(HasSubstr(kLine.substr(0, 8)))));
  }
  EXPECT_THAT(errorOf([] { JobKey::read(kLine); }), AllOf(HasSubstr("HUSHRING_KEY"), Not(HasSubstr(kLine))));
  EXPECT_THAT(errorOf([] { JobKey::read("/"); }), HasSubstr("Is a directory"));
  EXPECT_THAT(errorOf([] { JobKey::read("/dev/zero"); }), HasSubstr("far too long"));
  EXPECT_THAT(errorOf([] { JobKey::fromSettings({}); }), HasSubstr("no key"));
  EXPECT_THAT(errorOf([] { JobKey::fromSettings({.keyFile = "f", .keyInEnvironment = true}); }), HasSubstr("both"));
}

TEST(JobKey, ComesThroughLinksAndPipesAndWarnsOfOtherReaders) {
  const Folder folder;
  CapturedLog log;
  const std::string file = folder.write("key", kLine), link = folder.path() + "/link";
  std::filesystem::create_symlink(file, link);
  expectKnownKey(JobKey::read(link));

  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const Descriptor reading(ends[0]);
  writeAll(Descriptor(ends[1]), asBytes(kLine), "the pipe");
  expectKnownKey(JobKey::read(concat("/dev/fd/", reading.get())));
  EXPECT_EQ(log.take(), "");

  ASSERT_EQ(chmod(file.c_str(), 0640), 0);
  expectKnownKey(JobKey::read(link));
  EXPECT_THAT(log.take(), HasSubstr("other users can read"));
}

TEST(JobKey, FromAPipeServesEveryReaderInTheProcess) {
  const Folder folder;
  const Settings chosen{.keyFile = folder.path() + "/fifo"};
  ASSERT_EQ(mkfifo(chosen.keyFile.c_str(), 0600), 0);
  {
    std::vector<std::jthread> readers;
    readers.reserve(4);
    for (int i = 0; i < 4; ++i) readers.emplace_back([&] { expectKnownKey(JobKey::fromSettings(chosen)); });
    writeAll(Descriptor(open(chosen.keyFile.c_str(), O_WRONLY)), asBytes(kLine), "the pipe");
  }
  std::filesystem::remove(chosen.keyFile);
  expectKnownKey(JobKey::fromSettings(chosen));
}

TEST(JobKey, FromAnotherPipeAtTheSamePathIsReadAnew) {
  const Descriptor place(open("/dev/null", O_RDONLY));
  for (int round = 0; round < 2; ++round) {
    const JobKey key = JobKey::generate();
    int ends[2];
    ASSERT_EQ(pipe(ends), 0);
    ASSERT_EQ(dup2(Descriptor(ends[0]).get(), place.get()), place.get());
    writeAll(Descriptor(ends[1]), key.line(), "the pipe");
    EXPECT_EQ(JobKey::fromSettings({.keyFile = concat("/dev/fd/", place.get())}).fingerprint(), key.fingerprint());
  }
}

TEST(JobKey, IsRefusedInAFileThatOthersCanWrite) {
  const Folder folder;
  CapturedLog log;
  const std::string file = folder.write("key", kLine);
  for (const mode_t mode : {0620, 0602, 0664, 0666}) {
    ASSERT_EQ(chmod(file.c_str(), mode), 0);
    EXPECT_THAT(errorOf([&] { JobKey::read(file); }), HasSubstr("other users can write the key file " + file));
  }
  const Descriptor unnamed(memfd_create("key", MFD_CLOEXEC));  // its mode is 0777
  writeAll(unnamed, asBytes(kLine), "the memfd");
  expectKnownKey(JobKey::read(concat("/proc/self/fd/", unnamed.get())));
  EXPECT_EQ(log.take(), "");
}

TEST(JobKey, GivenAsAPathIsNotRepeatedHoweverItIsCutOrQuoted) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string key(43, 'A');
    for (char& digit : key) digit = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"[random() % 64];
    const size_t length = 24 + random() % 20;
    const std::string part = round % 8 ? key.substr(random() % (44 - length), length) : hex(asBytes(key).first(32));
    for (const std::string& path : {part, '"' + part + "=\"", "'" + part + "'", "/tmp/" + part, "KEY=" + part + "\r"}) {
      const std::string error = errorOf([&] { JobKey::read(path); });
      ASSERT_THAT(error, HasSubstr("HUSHRING_KEY"));
      for (size_t i = 0; i + 8 <= part.size(); ++i) ASSERT_THAT(error, Not(HasSubstr(part.substr(i, 8))));
    }
  }
  const Folder folder;
  const std::string present = folder.write("TrainingJob01.key", "");
  EXPECT_EQ(describeFailure(present, EACCES), present + ": Permission denied");
  const std::string absent = "/run/secrets/hushring/absent-2026.key";
  EXPECT_THAT(errorOf([&] { JobKey::read(absent); }), HasSubstr(absent + ": No such file"));
}

TEST(JobKey, IsWrittenPrivatelyAndNeverOverAnother) {
  const Folder folder;
  const std::string file = folder.path() + "/key";
  JobKey::parse(asBytes(kLine), "it").write(file);
  struct stat status{};
  ASSERT_EQ(stat(file.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600U);
  EXPECT_THAT(errorOf([&] { JobKey::generate().write(file); }), HasSubstr("never overwritten"));
  expectKnownKey(JobKey::read(file));
}

}  // namespace
}  // namespace hushring::testing
