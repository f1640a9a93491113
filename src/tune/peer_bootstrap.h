// --listen and --connect, by which a command finds its peer on another node.
#pragma once

#include "base/log.h"
#include "coll/bootstrap/rendezvous.h"
#include "tune/plain_bootstrap.h"

namespace hushring::tuning {

// One of the two is HOST:PORT. The listener is rank 0.
inline PlainBootstrap bootstrapWithPeer(std::string_view purpose, const std::string& listen, const std::string& connect,
                                        Timeout timeout) {
  const bool leads = connect.empty();
  const std::string& text = leads ? listen : connect;
  const std::optional<HostAndPort> where = parseHostAndPort(text);
  if (!where) throw Error(Error::kUsage, '"', printable(text), "\" is not HOST:PORT with a port from 1 to 65535");
  logInfo("waiting for the peer at ", printable(text));
  if (!leads) return {purpose, 2, 1, locate(*where, timeout), timeout};
  return {purpose, 2, ListeningSocket(listeningAddress(*where), {where->port, where->port}), timeout};
}

}  // namespace hushring::tuning
