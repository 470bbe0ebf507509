// Messages between the ranks of one machine, over Unix sockets. A send never waits for its receiver.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace fake {

constexpr std::chrono::seconds kPatience{300};
using Bytes = std::vector<char>;

// One rank's connection to another. A thread empties the socket, so that its buffer never holds up the sender.
class Link {
 public:
  Link(int out, int in) : out_(out), inbox_(std::make_shared<Inbox>()) {
    std::thread([socket = in, inbox = inbox_] {
      for (uint64_t size; read_all(socket, &size, sizeof size);) {
        Bytes message(size);
        if (!read_all(socket, message.data(), size)) break;
        std::lock_guard lock(inbox->mutex);
        inbox->messages.push_back(std::move(message));
        inbox->changed.notify_all();
      }
      std::lock_guard lock(inbox->mutex);
      inbox->is_closed = true;
      inbox->changed.notify_all();
    }).detach();
  }

  void send(const void* data, uint64_t size) {
    write_all(out_, &size, sizeof size);
    write_all(out_, data, size);
  }

  Bytes receive() {
    std::unique_lock lock(inbox_->mutex);
    inbox_->changed.wait_for(lock, kPatience, [&] { return inbox_->is_closed || !inbox_->messages.empty(); });
    if (inbox_->messages.empty()) throw std::runtime_error(inbox_->is_closed ? "a rank has ended" : "a rank does not answer");
    Bytes message = std::move(inbox_->messages.front());
    inbox_->messages.pop_front();
    return message;
  }

  static bool read_all(int socket, void* data, size_t size) {
    for (size_t done = 0; done < size;) {
      const ssize_t count = ::recv(socket, static_cast<char*>(data) + done, size - done, 0);
      if (count == 0 || (count < 0 && errno != EINTR)) return false;
      done += std::max<ssize_t>(count, 0);
    }
    return true;
  }

  static void write_all(int socket, const void* data, size_t size) {
    for (size_t done = 0; done < size;) {
      const ssize_t count = ::send(socket, static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
      if (count < 0 && errno != EINTR) throw std::runtime_error("a rank has ended");
      done += std::max<ssize_t>(count, 0);
    }
  }

 private:
  struct Inbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Bytes> messages;
    bool is_closed = false;
  };

  int out_;
  std::shared_ptr<Inbox> inbox_;
};

// Connects this rank to every rank of its group, itself included. Each calls those below it, and waits for the rest.
inline std::vector<Link> connect_all(const std::string& group, uint32_t size, uint32_t rank) {
  const auto address_of = [&](uint32_t rank) {
    sockaddr_un address{AF_UNIX, {}};
    (group + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);  // not a file
    return address;
  };
  const auto new_socket = [] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); };
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  const timeval patience{kPatience.count(), 0}, forever{};
  std::vector<int> sockets(size);

  const int listener = new_socket();
  const sockaddr_un own = address_of(rank);
  if (::bind(listener, reinterpret_cast<const sockaddr*>(&own), sizeof own) || ::listen(listener, size))
    throw std::runtime_error("this rank is in the group already");
  ::setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  for (uint32_t peer = 0; peer < rank; ++peer) {
    const sockaddr_un address = address_of(peer);
    sockets[peer] = new_socket();
    while (::connect(sockets[peer], reinterpret_cast<const sockaddr*>(&address), sizeof address)) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("a rank does not join the group");
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    Link::write_all(sockets[peer], &rank, sizeof rank);
  }
  for (uint32_t joined = rank + 1; joined < size;) {
    uint32_t peer;
    const int socket = ::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (socket < 0 && errno == EINTR) continue;
    if (socket < 0 || !Link::read_all(socket, &peer, sizeof peer)) throw std::runtime_error("a rank does not join the group");
    ::setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &forever, sizeof forever);
    sockets.at(peer) = socket;
    ++joined;
  }
  ::close(listener);

  int to_itself[2];
  ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, to_itself);
  std::vector<Link> links;
  for (uint32_t peer = 0; peer < size; ++peer)
    links.push_back(peer == rank ? Link(to_itself[0], to_itself[1]) : Link(sockets[peer], sockets[peer]));
  return links;
}

}  // namespace fake
