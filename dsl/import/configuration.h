// Reads the config.yaml of kvx-gen's and kvx-eval's --config. Its keys, and the spec that they
// make, are the data in configuration/.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <string>
#include <vector>

namespace kvx {

struct Configuration {
  std::string spec;  // its layout and policy, for any model
  std::string json;  // that, every key's value and effect, and the warnings about the file
  // Those warnings, and what the file asks for that a spec cannot hold.
  std::vector<std::string> warnings;
};

// An error names the file, the line and the key at fault.
llvm::Expected<Configuration> importConfiguration(llvm::StringRef path);

}  // namespace kvx
