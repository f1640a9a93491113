// TLS 1.3 with AES-128-GCM on the system's OpenSSL, set up for speed: it reads ahead and writes 256 KiB at a time.
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "base/error.h"
#include "probes/contender.h"

namespace hushring::perf {
namespace {

constexpr long kBufferBytes = 257 << 10;  // with room for the records' overhead

template <auto kFree>
struct Free {
  void operator()(auto* object) const noexcept { kFree(object); }
};
using Context = std::unique_ptr<SSL_CTX, Free<SSL_CTX_free>>;
using Connection = std::unique_ptr<SSL, Free<SSL_free>>;

void require(bool succeeded) {
  if (!succeeded) throw Error(Error::kSystem, "OpenSSL: ", ERR_error_string(ERR_get_error(), nullptr));
}

// Whether the call is done, rather than waiting for the socket.
bool done(const Connection& connection, int result) {
  if (result > 0) return true;
  const int reason = SSL_get_error(connection.get(), result);
  require(reason == SSL_ERROR_WANT_READ || reason == SSL_ERROR_WANT_WRITE);
  return false;
}

// The certificate is not checked: the handshake is not what we time.
Context makeContext() {
  Context context(SSL_CTX_new(TLS_method()));
  const std::unique_ptr<EVP_PKEY, Free<EVP_PKEY_free>> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"));
  const std::unique_ptr<X509, Free<X509_free>> certificate(X509_new());
  require(
      context && key && certificate && X509_set_pubkey(certificate.get(), key.get()) &&
      X509_gmtime_adj(X509_getm_notBefore(certificate.get()), 0) &&
      X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 3600) &&
      X509_sign(certificate.get(), key.get(), nullptr) && SSL_CTX_use_certificate(context.get(), certificate.get()) &&
      SSL_CTX_use_PrivateKey(context.get(), key.get()) &&
      SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION) &&
      SSL_CTX_set_ciphersuites(context.get(), "TLS_AES_128_GCM_SHA256") && SSL_CTX_set_num_tickets(context.get(), 0));
  SSL_CTX_set_read_ahead(context.get(), 1);
  SSL_CTX_set_default_read_buffer_len(context.get(), kBufferBytes);
  return context;
}

class Tls final : public Contender {
 public:
  explicit Tls(SocketPair sockets) : sockets_(std::move(sockets)), out_(wrap(*sockets_.out)), in_(wrap(*sockets_.in)) {
    for (bool connected = false, accepted = false; !connected || !accepted;) {
      connected = connected || done(out_, SSL_connect(out_.get()));
      accepted = accepted || done(in_, SSL_accept(in_.get()));
    }
    // Else each record of 16 KiB would be a system call and a packet of its own.
    BIO* const buffer = BIO_new(BIO_f_buffer());
    require(buffer && BIO_set_write_buffer_size(buffer, kBufferBytes));
    SSL_set0_wbio(out_.get(), BIO_push(buffer, BIO_new_socket(sockets_.out->descriptor(), BIO_NOCLOSE)));
  }

  void send(const Slots& slots, size_t messages) override {
    for (size_t i = 0; i < messages; ++i) {
      size_t written = 0;
      while (!done(out_, SSL_write_ex(out_.get(), slots[i].data(), slots.bytes, &written))) continue;
      BIO* const buffer = SSL_get_wbio(out_.get());
      while (BIO_flush(buffer) <= 0) require(BIO_should_retry(buffer));
    }
  }

  void receive(const Slots& slots, size_t messages) override {
    for (size_t i = 0; i < messages; ++i) {
      for (Bytes rest = slots[i]; !rest.empty();) {
        size_t read = 0;
        if (done(in_, SSL_read_ex(in_.get(), rest.data(), rest.size(), &read))) rest = rest.subspan(read);
      }
    }
  }

 private:
  Connection wrap(const Socket& socket) const {
    Connection connection(SSL_new(context_.get()));
    require(connection && SSL_set_fd(connection.get(), socket.descriptor()));
    return connection;
  }

  SocketPair sockets_;
  Context context_ = makeContext();
  Connection out_, in_;
};

}  // namespace

std::unique_ptr<Contender> tls(const End& end, Findings& findings) {
  findings.facts["openssl"] = OpenSSL_version(OPENSSL_VERSION_STRING);
  return std::make_unique<Tls>(connectSockets(end));
}

}  // namespace hushring::perf
