// The frame of a command: --help, --version, and one message for a failure.
#pragma once

#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>

#include "support/flags.h"
#include "support/interruption.h"

namespace kvx {

// A Command has declare(CLI::App&) and run(). Returns 2 for bad flags, and 1 for any other failure.
template <typename Command>
int runCommand(const char* name, const char* summary, int argc, char** argv) {
  try {
    CLI::App app(summary, name);
    app.set_version_flag("--version", std::string(name) + " " KVX_VERSION);
    Command command;
    command.declare(app);
    try {
      parseFlags(app, argc, argv);
    } catch (const CLI::Success& request) {
      return app.exit(request);
    }
    command.run();
    if (!std::cout.flush()) throw std::runtime_error("cannot write standard output");
    return 0;
  } catch (const Interrupted&) {
    return 1;  // the process has died by now, but the stack unwinds only toward a handler
  } catch (const std::exception& error) {
    std::cerr << name << ": error: " << error.what() << '\n';
    return dynamic_cast<const CLI::ParseError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace kvx
