// Random choices that are the same with every compiler and standard library.
#pragma once

#include <initializer_list>
#include <random>

namespace kvx::reference {

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  int between(int least, int most) {
    return least + static_cast<int>(engine_() % (most - least + 1));
  }
  bool oneIn(int chances) { return between(1, chances) == 1; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[engine_() % choices.size()];
  }

 private:
  std::mt19937 engine_;
};

}  // namespace kvx::reference
