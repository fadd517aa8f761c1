#include "speech/commands.h"

int main(int argc, char** argv) {
  using namespace recipes::speech;
  return abreast::run_command(argc, argv,
                              {train_command(), evaluate_command(), transcribe_command()});
}
