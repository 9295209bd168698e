// CLI11, made strict. By itself it drops the comma of 0,125, reads 010 as octal and takes --sinks=4
// for --sinks.
#pragma once

#include <CLI/CLI.hpp>
#include <stdexcept>
#include <string>

namespace kvx {

// In place of app.parse. Every flag of a numeric type goes through parseNumber, and an unknown flag
// is answered with the nearest known one.
void parseFlags(CLI::App& app, int argc, char** argv);

// Adds a flag whose text `read` takes, and may refuse with std::invalid_argument.
template <typename Read>
CLI::Option* addParsedFlag(CLI::App& app, const std::string& name, Read read,
                           const std::string& help) {
  const auto naming = [name, read](const std::string& text) {
    try {
      read(text);
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  return app.add_option_function<std::string>(name, naming, help);
}

}  // namespace kvx
