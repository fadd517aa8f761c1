#include "base/socket.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

AddressList look_up(const Endpoint& endpoint, int flags, int* status = nullptr) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int result =
      getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &list);
  if (status != nullptr) *status = result;
  return {list, freeaddrinfo};
}

Endpoint endpoint_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  std::string_view text = host.data();
  // How a socket for both families shows IPv4.
  if (text.starts_with("::ffff:") && text.find('.') != std::string::npos) text.remove_prefix(7);
  return {std::string(text), parse_number<int>(port.data()).value_or(0)};
}

Endpoint end_of(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  return ask(socket, address, &size) == 0 ? endpoint_of(address) : Endpoint();
}

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// The socket, or a closed one with errno as it was.
Descriptor open_if(bool succeeded, Descriptor socket) {
  if (succeeded) return socket;
  const int problem = errno;
  {
    const Descriptor closing = std::move(socket);
  }
  errno = problem;
  return {};
}

Descriptor listen_on(const Endpoint& numeric) {
  const AddressList address = look_up(numeric, AI_NUMERICHOST);
  Descriptor listener(socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (!listener.is_open()) return listener;
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address->ai_family == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const bool listens = bind(listener.get(), address->ai_addr, address->ai_addrlen) == 0 &&
                       listen(listener.get(), SOMAXCONN) == 0;
  return open_if(listens, std::move(listener));
}

}  // namespace

std::vector<std::string> resolve(const std::string& host) {
  int status = 0;
  const AddressList list = look_up({host, 0}, 0, &status);
  if (status != 0) {
    throw Error(Failure::device, "the name {} does not resolve: {}", host, gai_strerror(status));
  }
  std::vector<std::string> addresses;
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    const std::string address = endpoint_of(entry->ai_addr).host;
    if (std::ranges::count(addresses, address) == 0) addresses.push_back(address);
  }
  return addresses;
}

bool is_loopback(const std::string& address) {
  return (address.starts_with("127.") || address == "::1") && look_up({address, 0}, AI_NUMERICHOST);
}

Descriptor listen_at(const Endpoint& endpoint) {
  if (endpoint.host == "localhost") return listen_on({"127.0.0.1", endpoint.port});
  if (is_loopback(endpoint.host)) return listen_on(endpoint);
  Descriptor both = listen_on({"::", endpoint.port});
  if (both.is_open() || errno == EADDRINUSE) return both;
  return listen_on({"0.0.0.0", endpoint.port});
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor connection(accept4(listener.get(), nullptr, nullptr, kSocketFlags));
  if (connection.is_open()) set_option(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  return connection;
}

Descriptor begin_connecting(const Endpoint& numeric) {
  const AddressList address = look_up(numeric, AI_NUMERICHOST);
  if (!address) throw internal_error("{} is not an address", numeric.host);
  Descriptor connection(socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (!connection.is_open()) return connection;
  set_option(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  const bool has_begun =
      connect(connection.get(), address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS;
  return open_if(has_begun, std::move(connection));
}

int connection_problem(const Descriptor& socket) {
  int problem = 0;
  socklen_t size = sizeof problem;
  return getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &problem, &size) == 0 ? problem : errno;
}

Endpoint own_end(int socket) {
  return end_of(socket, getsockname);
}

Endpoint far_end(int socket) {
  return end_of(socket, getpeername);
}

int64_t tcp_traffic() {
  uint64_t bytes = 0;
  for (const Path& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(std::stoi(entry.filename()), IPPROTO_TCP, TCP_INFO, &info, &size) == 0)
      bytes += info.tcpi_bytes_acked + info.tcpi_bytes_received;
  }
  return static_cast<int64_t>(bytes);
}

std::string interface_of(const std::string& address) {
  ifaddrs* list = nullptr;
  check_system(getifaddrs(&list), "getifaddrs");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const sockaddr* own = entry->ifa_addr;
    const bool is_internet =
        own != nullptr && (own->sa_family == AF_INET || own->sa_family == AF_INET6);
    if (is_internet && endpoint_of(own).host == address) return entry->ifa_name;
  }
  return "";
}

}  // namespace abreast::engine
